"""Turns tokens into text, holding back partial characters and possible stop strings."""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import compress

from peerd.protocol.requests.chat import CallStarted, Content, Part, ReplyForm
from peerd.protocol.requests.events import FinishReason, Token
from peerd.protocol.text.replies import ReplyParser

_INCOMPLETE = "\ufffd"
_WINDOW_TOKENS = 64
_CHARACTER_BYTES = 4
_PLAIN = ReplyForm()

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
    """The text of one answer. Stop strings count only in its content, not in its reasoning or tool calls."""

    def __init__(
        self,
        decode: Decode,
        tokens: Sequence[int],
        stops: Sequence[str],
        unsettled: int = 0,
        shown: int = 0,
        *,
        spell: Decode | None = None,
        form: ReplyForm = _PLAIN,
        answered: int = 0,
    ) -> None:
        """`unsettled`, `shown` and `answered` restore an earlier stream, and mean what they do in `Generate`.

        With `spell`, a stop string may hold special tokens.
        """
        self._decode, self._spell, self._stops = decode, spell, stops
        self._form = form if stops else _PLAIN
        self._parser = ReplyParser(self._form)
        self._hidden_text = cache(self._hidden_text_of)
        self._held = ""  # with the special tokens that a stop string may hold
        self._visible: list[bool] = []  # for each of its characters
        self._parsed = 0  # how many of them the parser has told apart
        self._content = ""  # the end of the content, as far as it may begin a stop string
        self.stop_string: str | None = None
        settled = len(tokens) - unsettled
        start = settled if self._form == _PLAIN else min(settled, len(tokens) - answered)
        self._detokenizer = Detokenizer(decode, tokens[:start])
        for position in range(start, len(tokens)):
            self._stop_in(self._read(tokens[position]))
            if position < settled:
                self._release(len(self._held))
        visible = [index for index, is_visible in enumerate(self._visible) if is_visible][:shown]
        self._release(visible[-1] + 1 if visible else 0)
        self._content = self._content[max(0, len(self._content) - len(self._held)) :]

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    @property
    def holding(self) -> bool:
        return not self.stopped and bool(self._held or self._detokenizer.incomplete)

    @property
    def held_back(self) -> str:
        """The text that the caller has not been given."""
        shown = "".join(compress(self._held, self._visible))
        return "" if self.stopped else shown + self._detokenizer.incomplete

    def push(self, token: int) -> str:
        """The text that is now safe to show."""
        if found := self._stop_in(self._read(token)):
            return self._cut(*found)
        if token in self._form.special:  # The caller's parser must get it after all the text before it.
            self._content = ""
            return self._release(len(self._held))
        undecided = (self._held.find(stop, max(0, self._parsed - len(stop) + 1)) for stop in self._stops)
        return self._release(
            min([_partial_match(self._held, self._stops), *(at for at in undecided if at >= 0)])
        )

    def end(self, finish: FinishReason, token: int | None = None) -> str:
        """The rest. An end `token` has no text, but may complete a stop string."""
        if self.stopped:
            return ""
        hidden = "" if token is None else self._hidden_text(token)
        incomplete, self._detokenizer.incomplete = self._detokenizer.incomplete, ""
        self._hold(incomplete, hidden)
        found = self._stop_in(self._parser.push(Token(-1, incomplete + hidden, finish=finish)))
        return self._cut(*found) if found else self._release(len(self._held))

    def _hidden_text_of(self, token: int) -> str:
        """Only a stop string that names a special token sees it, so that "end" is not found in one."""
        if not (self._stops and self._spell) or token in self._form.special or self._decode([token]):
            return ""
        name = self._spell([token])
        tails = (stop[start:] for stop in self._stops if (start := stop.rfind(name[:2])) >= 0)
        return name if any(name in stop for stop in self._stops) or any(map(name.startswith, tails)) else ""

    def _hold(self, text: str, hidden: str) -> None:
        self._held += text + hidden
        self._visible += [True] * len(text) + [False] * len(hidden)

    def _read(self, token: int) -> list[Part]:
        text, hidden, before = self._detokenizer.push(token), self._hidden_text(token), len(self._held)
        self._hold(text, hidden)
        if parts := self._parser.push(Token(token, text + hidden)):
            # The parser keeps what may yet prove to be a marker, or the space before one.
            last = "" if isinstance(parts[-1], CallStarted) else parts[-1].text[-1:]
            self._parsed = max(before, self._held.rfind(last, before) + 1 if last else 0)
        return parts

    def _stop_in(self, parts: Sequence[Part]) -> tuple[str, str] | None:
        """The first stop string that these parts complete, and the content from its start on."""
        first = None
        for part in parts:
            content = self._content + part.text if isinstance(part, Content) else ""
            self._content = content[_partial_match(content, self._stops) :]
            found = [(start, stop) for stop in self._stops if (start := content.find(stop)) >= 0]
            if found and first is None:
                start, stop = min(found)
                first = stop, content[start:]
        return first

    def _cut(self, stop: str, rest: str) -> str:
        self.stop_string = stop
        return self._release(max(0, self._held.rfind(rest)))

    def _release(self, count: int) -> str:
        text = "".join(compress(self._held[:count], self._visible))
        self._held, self._parsed = self._held[count:], max(0, self._parsed - count)
        del self._visible[:count]
        return text


def _partial_match(text: str, stops: Sequence[str]) -> int:
    """Where the longest tail of `text` that is an unfinished stop starts, or the length of `text`."""
    for start in range(max(0, len(text) - max(map(len, stops), default=0)), len(text)):
        tail = text[start:]
        if any(stop.startswith(tail) and stop != tail for stop in stops):
            return start
    return len(text)
