"""Turns tokens into text, holding back partial characters and possible stop strings."""

from collections.abc import Callable, Sequence
from functools import cache

from peerd.protocol import limits

_INCOMPLETE = "\ufffd"
_WINDOW_TOKENS = 64
_CHARACTER_BYTES = 4

Decode = Callable[[Sequence[int]], str]


class Detokenizer:
    """Decodes new tokens after some context, because some tokenizers drop a text's first space.

    The context is one whole token if there is any: a byte-fallback decoder spoils a whole run of bytes,
    earlier characters included, when the last of them is incomplete.
    """

    def __init__(self, decode: Decode, earlier: Sequence[int]) -> None:
        self._decode = decode
        last_whole = next(filter(cache(self._is_whole), reversed(earlier)), None)
        self._start_after(earlier if last_whole is None else [last_whole])

    def _is_whole(self, token: int) -> bool:
        text = self._decode([token])
        return bool(text) and _INCOMPLETE not in text

    def _start_after(self, context: Sequence[int]) -> None:
        self._context = list(context[-_WINDOW_TOKENS:])
        self._window = list(self._context)
        self._taken = self._context_length = len(self._decode(self._context))
        self.incomplete = ""

    def push(self, token: int) -> str:
        """The whole characters that this token adds."""
        if self.incomplete and not self._decode([token]) and self._adds_nothing(token):
            return ""
        self._window.append(token)
        text = self._decode(self._window)
        added = text[self._taken :].rstrip(_INCOMPLETE)
        self._taken += len(added)
        self.incomplete = text[self._taken :]
        if not self.incomplete:
            context = self._context if self._context_length else self._window
            self._start_after([token] if self._is_whole(token) else context)
        elif len(self._window) > len(self._context) + _WINDOW_TOKENS:
            added += self._shorten_window()
        return added

    def _adds_nothing(self, token: int) -> bool:
        return self._decode([*self._window, token]) == self._decode(self._window)

    def _shorten_window(self) -> str:
        """For bytes that never end in a whole character. Returns what no later byte can complete."""
        kept = _CHARACTER_BYTES - 1
        settled, self.incomplete = self.incomplete[:-kept], self.incomplete[-kept:]
        self._window = self._context + self._window[-4 * _CHARACTER_BYTES :]
        self._taken = len(self._decode(self._window)) - len(self.incomplete)
        return settled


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
        safe = min(found) if found else _partial_match(text, self._stops)
        self._held = text[safe:]
        return text[:safe]


def _partial_match(text: str, stops: Sequence[str]) -> int:
    """Where the longest tail of `text` that begins a stop starts, or the length of `text`.

    What it passes over is shown, so each character is passed over only once.
    """
    for start in range(len(text) if stops else 0):
        tail = text[start : start + limits.STOP_CHARACTERS]
        if any(stop.startswith(tail) for stop in stops):
            return start
    return len(text)
