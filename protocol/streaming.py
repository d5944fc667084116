"""Turns tokens into text, holding back partial characters and possible stop strings."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8

Decode = Callable[[Sequence[int]], str]


class Detokenizer:
    """Decodes each token after a few before it, because some tokenizers drop a text's first space."""

    def __init__(self, decode: Decode, earlier: Sequence[int]) -> None:
        self._decode = decode
        self._recent = list(earlier[-_CONTEXT_TOKENS:])
        self._settle()

    def _settle(self) -> None:
        """Starts a window on the shortest tail of the recent tokens that is whole text by itself."""
        del self._recent[:-_CONTEXT_TOKENS]
        self._window: list[int] = []
        self._taken = 0
        self.incomplete = ""
        for length in range(1, len(self._recent) + 1):
            text = self._decode(self._recent[-length:])
            if text and _INCOMPLETE not in text:
                self._window, self._taken = self._recent[-length:], len(text)
                return

    def push(self, token: int) -> str:
        """The whole characters that this token adds."""
        self._recent.append(token)
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(_INCOMPLETE)
        added = whole[self._taken :]
        if whole == text:
            self._settle()
        else:
            self._taken += len(added)
            self.incomplete = text[self._taken :]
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
