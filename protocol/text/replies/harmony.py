"""Reads gpt-oss's replies: messages whose headers name a channel, and perhaps a tool."""

import re

from peerd.protocol.text.replies.formats import CHANNEL, END, MESSAGE, NEXT_MESSAGE, RECIPIENT, TURN_ENDS
from peerd.protocol.text.replies.json_calls import read_arguments
from peerd.protocol.text.replies.reader import Reader, Rule

_ENDS = (END, *TURN_ENDS)
_PEOPLE = ("to=user", "to=assistant", "to=all")
_HEADER_LETTERS = 512
_ADDRESS = re.compile(r"to=[\w.:-]+")


def read_harmony(reader: Reader) -> Rule[None]:
    last_spoken = None
    while (yield from reader.peek()):
        header = yield from _header(reader)
        if header is None:
            return
        address = found[0] if (found := _ADDRESS.search(header)) else ""
        name = address.removeprefix(RECIPIENT).removeprefix("to=")  # its built-in tools have no prefix
        if address not in _PEOPLE and reader.may_call(name) and (yield from read_arguments(reader, name)):
            yield from reader.drop(*_ENDS)
            continue
        thinks = "analysis" in header and not address
        add = reader.add_reasoning if thinks else reader.add_content
        if last_spoken == add:
            add("\n\n")
        last_spoken = add
        add(address and f"{address} ")  # no call, so it stays content
        yield from reader.pass_on(add, _ENDS)
        if not (yield from reader.peek()):
            add(reader.take())


def _header(reader: Reader) -> Rule[str | None]:
    """Empty if the model wrote none, and None if the reply ends in it."""
    yield from reader.drop(NEXT_MESSAGE)
    start = reader.at
    if (yield from reader.match(CHANNEL, "to=", MESSAGE)):
        reader.at = start
        while reader.at < start + _HEADER_LETTERS:
            if (yield from reader.match(MESSAGE, spaces_first=False)):
                reader.take()
                return reader.since(start)
            if not (yield from reader.peek()):
                return None
            reader.at += 1
    return ""
