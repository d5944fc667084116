"""Reads arguments written as in Python, or in Gemma's notation, and streams them as JSON."""

from peerd.protocol.text.replies.formats import Literals
from peerd.protocol.text.replies.json_calls import parsed
from peerd.protocol.text.replies.reader import STAND_INS, Reader, Rule
from peerd.protocol.text.replies.tagged_calls import as_json, escaped

_PUNCTUATION = {"{": "{", "[": "[", "(": "[", "}": "}", "]": "]", ")": "]", ":": ": ", "=": ": ", ",": ""}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_JSON_ESCAPES = frozenset('"\\/bfnrtu')


def read_literals(reader: Reader, name: str, style: Literals) -> Rule[bool]:
    if not (yield from reader.match(style.brackets[0])):
        return False
    reader.start_call(name)
    reader.add_arguments("{")
    depth, comma = 1, False
    while depth:
        yield from reader.drop_spaces()
        letter = yield from reader.peek()
        marked = style.quote and (yield from reader.drop(style.quote))
        if not marked and _is_foreign(letter):
            break
        if comma and letter not in "}])":
            reader.add_arguments(", ")
        comma = letter == ","
        if marked and style.quote:
            yield from _marked_string(reader, style.quote)
        elif letter in "\"'":
            yield from _quoted_string(reader, letter)
        elif letter in _PUNCTUATION:
            reader.at += 1
            depth += (letter in "{[(") - (letter in "}])")
            reader.add_arguments(_PUNCTUATION[letter] if depth else "}")
        else:
            yield from _bare_word(reader)
    reader.take()
    return True


def _is_foreign(letter: str) -> bool:
    """The end of the reply, or a marker that cuts the call short."""
    return letter in ("", "<") or ord(letter) in STAND_INS


def _marked_string(reader: Reader, quote: str) -> Rule[None]:
    reader.add_arguments('"')
    while (yield from reader.peek()):
        if (yield from reader.match(quote, spaces_first=False)):
            reader.add_arguments('"')
            return
        reader.at += 1
        reader.add_arguments(escaped(reader.take()))


def _quoted_string(reader: Reader, quote: str) -> Rule[None]:
    reader.at += 1
    reader.add_arguments('"')
    while letter := (yield from reader.peek()):
        reader.take()
        reader.at += 1
        if letter == quote:
            reader.add_arguments('"')
            return
        following = (yield from reader.peek()) if letter == "\\" else ""
        if following in _JSON_ESCAPES or following == "'":
            reader.at += 1
            reader.add_arguments("'" if following == "'" else letter + following)
        else:
            reader.add_arguments(escaped(reader.take()))


def _bare_word(reader: Reader) -> Rule[None]:
    while not (_is_foreign(letter := (yield from reader.peek())) or letter in _PUNCTUATION):
        reader.at += 1
    word = reader.take().strip()
    value = _CONSTANTS.get(word, word)
    reader.add_arguments(as_json(word) if letter in (":", "=") or parsed(value) is ... else value)
