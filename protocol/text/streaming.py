"""Turns tokens into text, holding back partial characters and possible stop strings."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"

Decode = Callable[[Sequence[int]], str]


class Detokenizer:
    """Decodes new tokens after some context, because some tokenizers drop a text's first space.

    The context is one whole token if there is any: a byte-fallback decoder spoils a whole run of bytes,
    earlier characters included, when the last of them is incomplete.
    """

    def __init__(self, decode: Decode, earlier: Sequence[int]) -> None:
        self._decode = decode
        self._start_after(next(([token] for token in reversed(earlier) if self._is_whole(token)), earlier))

    def _is_whole(self, token: int) -> bool:
        text = self._decode([token])
        return bool(text) and _INCOMPLETE not in text

    def _start_after(self, context: Sequence[int]) -> None:
        self._context = list(context)
        self._window = list(context)
        self._taken = self._context_length = len(self._decode(context))
        self.incomplete = ""

    def push(self, token: int) -> str:
        """The whole characters that this token adds."""
        self._window.append(token)
        text = self._decode(self._window)
        added = text[self._taken :].rstrip(_INCOMPLETE)
        self._taken += len(added)
        self.incomplete = text[self._taken :]
        if not self.incomplete:
            context = self._context if self._context_length else self._window
            self._start_after([token] if self._is_whole(token) else context)
        return added


class TextStream:
    """The text of one answer. `unsettled` and `shown` restore what an earlier stream held back."""

    def __init__(
        self, decode: Decode, tokens: Sequence[int], stops: Sequence[str], unsettled: int = 0, shown: int = 0
    ) -> None:
        settled = len(tokens) - unsettled
        self._detokenizer = Detokenizer(decode, tokens[:settled])
        self._stops = stops
        self._held = "".join(self._detokenizer.push(token) for token in tokens[settled:])[shown:]
        self.stopped = False

    @property
    def held_back(self) -> str:
        """What the end of the answer would flush."""
        return "" if self.stopped else self._held + self._detokenizer.incomplete

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        text = self._held + self._detokenizer.push(token)
        found = [start for stop in self._stops if (start := text.find(stop)) >= 0]
        self.stopped = bool(found)
        safe = min(found or (_partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]


def _partial_match(text: str, stop: str) -> int:
    """Where the longest tail of `text` that begins `stop` starts, or the length of `text`."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
