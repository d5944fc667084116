"""Reads a reply that is reasoning, and then content with calls in it, by its rows in the table of formats."""

from peerd.protocol.requests import chat
from peerd.protocol.text.replies.formats import CallFormat, Envelope, Literals, Tags, ThoughtFormat, words
from peerd.protocol.text.replies.json_calls import read_arguments, read_envelope
from peerd.protocol.text.replies.literal_calls import read_literals
from peerd.protocol.text.replies.reader import Reader, Rule
from peerd.protocol.text.replies.tagged_calls import read_tags


def read_marked(reader: Reader, thoughts: ThoughtFormat | None, calls: CallFormat | None) -> Rule[None]:
    state = reader.form.reasoning_state
    if thoughts and state and ((yield from reader.match(thoughts.start)) or state == "opened"):
        yield from reader.drop_spaces()
        yield from reader.pass_on(reader.add_reasoning, [thoughts.end])
        yield from reader.drop_spaces()
    if calls and not calls.triggers:
        yield from _bare_calls(reader, calls)
    framing = [pattern for pattern in thoughts.framing if pattern] if thoughts else []
    beginnings = calls.beginnings if calls and calls.triggers else []
    while True:
        made = reader.calls
        yield from reader.skip_spaces()
        if (yield from reader.drop(*framing)):
            continue
        if calls and (yield from reader.match(*beginnings)):
            yield from _calls(reader, calls)
        elif (yield from reader.peek()):
            reader.at += 1
        else:
            break
        reader.add_content(reader.take())
        if reader.calls > made:
            yield from reader.drop_spaces()
    reader.add_content(reader.take())


def _bare_calls(reader: Reader, calls: CallFormat) -> Rule[None]:
    """With no marker, only the start of the answer can be a call."""
    assert isinstance(calls.body, Envelope)
    while True:
        start = reader.at
        yield from reader.match(chat.PYTHON_TAG)
        made = reader.calls
        yield from read_envelope(reader, calls.body, marked=False)
        if reader.calls == made:
            reader.at = start
            return
        reader.add_content(reader.take())
        yield from reader.drop_spaces()
        yield from reader.match(";")


def _calls(reader: Reader, calls: CallFormat) -> Rule[None]:
    """What turns out to be no call is left as read."""
    while (yield from _call(reader, calls)):
        yield from _drop_words(reader, calls.end)
        if not (yield from reader.match(*(f"{calls.between} {start}" for start in calls.start))):
            yield from _drop_words(reader, calls.closing)
            return


def _drop_words(reader: Reader, pattern: str) -> Rule[None]:
    """A reply may end before the last of them."""
    for word in words(pattern):
        yield from reader.drop(word)


def _call(reader: Reader, calls: CallFormat) -> Rule[bool]:
    body = calls.body
    if isinstance(body, Envelope):
        return (yield from read_envelope(reader, body, marked=True))
    yield from reader.skip_spaces()
    start, name = reader.at, (yield from reader.word())
    if calls.after_name[0].startswith(":") and ":" in name:
        name = name.rpartition(":")[0]
        reader.at = start + len(name)
    if name not in reader.form.tools or not (yield from reader.match(*calls.after_name)):
        return False
    if isinstance(body, Tags):
        return (yield from read_tags(reader, name, body, calls.end))
    if isinstance(body, Literals):
        return (yield from read_literals(reader, name, body))
    return (yield from read_arguments(reader, name))
