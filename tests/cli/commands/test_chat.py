"""`swarmctl chat` with a model that reasons."""

import io
from contextlib import asynccontextmanager
from types import SimpleNamespace

from peerd.cli.commands.interactive import chat
from peerd.protocol.requests.chat import Content, Reasoning
from peerd.protocol.requests.events import Token


async def test_reasoning_is_neither_shown_as_the_answer_nor_sent_back(monkeypatch, capsys):
    sent = []

    async def events():
        yield Token(5, "<think>Hm.</think>Yes.")

    @asynccontextmanager
    async def generate(messages, on_waiting):
        sent.append(messages)
        yield SimpleNamespace(
            events=events, take_parts=lambda: [Reasoning("Hm."), Content("Yes.")], result=None
        )

    monkeypatch.setattr("sys.stdin", io.StringIO("One\nTwo\n"))
    await chat(SimpleNamespace(generate=generate), None, {}, as_json=False)
    shown = capsys.readouterr()
    assert shown.out == "Yes.\nYes.\n" and "Thinking: Hm." in shown.err
    assert sent[1][1] == {"role": "assistant", "content": "Yes."}


async def test_its_commands_reach_no_model_and_each_answer_has_its_speed(monkeypatch, capsys):
    sent, clock = [], iter([0, 2, 2.25, 2.5] * 3)

    async def events():
        for _ in range(3):
            yield Token(5, "a")

    @asynccontextmanager
    async def generate(messages, on_waiting):
        sent.append([message["content"] for message in messages])
        yield SimpleNamespace(events=events, take_parts=lambda: [Content("a")], result=None)

    monkeypatch.setattr("peerd.cli.commands.interactive.time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr("sys.stdin", io.StringIO("One\n/help\nTwo\n/clear\nThree\n/bye\nFour\n"))
    await chat(SimpleNamespace(generate=generate), None, {}, as_json=False)
    assert sent == [["One"], ["One", "aaa", "Two"], ["Three"]]
    notes = capsys.readouterr().err
    assert notes.count("3 tokens, 4.0 tok/s, first after 2.00 s") == 3 and "/bye" in notes
