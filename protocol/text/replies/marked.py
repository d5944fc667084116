"""Reads a reply that is reasoning, and then content with calls in it, by its rows in the table of formats."""

from peerd.protocol.requests import chat
from peerd.protocol.requests.events import Token
from peerd.protocol.text.replies.formats import CallFormat, Envelope, Literals, Tags, ThoughtFormat, words
from peerd.protocol.text.replies.json_calls import parsed, read_arguments, read_envelope
from peerd.protocol.text.replies.literal_calls import read_literals
from peerd.protocol.text.replies.reader import Reader, Rule
from peerd.protocol.text.replies.tagged_calls import read_tags


def read_marked(reader: Reader, thoughts: ThoughtFormat | None, calls: CallFormat | None) -> Rule[None]:
    state = reader.form.reasoning_state
    calls = calls if reader.form.tools else None
    if thoughts and state and ((yield from reader.match(thoughts.start)) or state == "opened"):
        yield from reader.drop_spaces()
        yield from _reasoning(reader, thoughts.end, calls if calls and calls.triggers else None)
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


def _reasoning(reader: Reader, end: str, calls: CallFormat | None) -> Rule[None]:
    """A model may forget to end it before its calls. One that goes on after a call has only mused on it."""
    while True:
        yield from reader.skip_spaces()
        if (yield from reader.drop(end)) or not (yield from reader.peek()):
            return
        if not (calls and (yield from reader.sees(*calls.beginnings))):
            reader.at += 1
        elif (yield from _sees_last_calls(reader, end, calls)):
            return
        reader.add_reasoning(reader.take())


def _sees_last_calls(reader: Reader, end: str, calls: CallFormat) -> Rule[bool]:
    """Whether the rest of the reply is whole calls, with no `end`. If not, reads what looked like them."""
    start, trial = reader.at, Reader(reader.form)
    trying = _run_of_calls(trial, calls)
    while next(trying, True) is None and not (yield from reader.match(end, spaces_first=False)):
        if letter := (yield from reader.peek()):
            reader.at += 1
            trial.feed(Token(-1, letter))
        elif (yield from reader.has_stopped()):
            trial.feed(Token(-1, "", finish="stop"))
        else:
            break
    found = (yield from reader.has_stopped()) and start + trial.at == reader.at and _made_whole_calls(trial)
    reader.at = start if found else start + max(1, len(trial.since(0).rstrip()))
    return found


def _run_of_calls(reader: Reader, calls: CallFormat) -> Rule[None]:
    made = -1
    while made < reader.calls and (yield from reader.match(*calls.beginnings)):
        made = reader.calls
        yield from _calls(reader, calls)
    yield from reader.skip_spaces()


def _made_whole_calls(reader: Reader) -> bool:
    arguments = [part.text for part in reader.new_parts() if isinstance(part, chat.CallArguments)]
    return bool(arguments) and all(isinstance(parsed(text), dict) for text in arguments)


def _bare_calls(reader: Reader, calls: CallFormat) -> Rule[None]:
    """With no marker, only the start of the answer can be a call."""
    assert isinstance(calls.body, Envelope)
    while True:
        start = reader.at
        tagged = yield from reader.match(chat.PYTHON_TAG)
        made = reader.calls
        yield from read_envelope(reader, calls.body, marked=tagged)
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
    if not reader.may_call(name) or not (yield from reader.match(*calls.after_name)):
        return False
    if isinstance(body, Tags):
        return (yield from read_tags(reader, name, body, calls))
    if isinstance(body, Literals):
        return (yield from read_literals(reader, name, body))
    return (yield from read_arguments(reader, name))
