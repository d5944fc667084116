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
