"""Where a stop string counts, and where it does not."""

import pytest

from peerd.client.transcript import Transcript
from peerd.protocol.requests.chat import ReplyForm
from peerd.protocol.requests.events import Token
from peerd.protocol.text.replies import ReplyParser, message_of
from peerd.protocol.text.streaming import TextStream

HERMES = ReplyForm("hermes", ("say",), "possible")
CALL = '<tool_call>\n{"name": "say", "arguments": {"text": "a END b"}}\n</tool_call>'
CHANNELS = ("<|channel|>", "<|message|>", "<|end|>", "<|start|>")
SPECIAL = ("<|im_start|>", "<|im_end|>", *CHANNELS)
HARMONY = ReplyForm(thought_format="harmony", special={SPECIAL.index(name): name for name in CHANNELS})


def reply(pieces, stops, form, *, resuming):
    """The last piece is an end token. Returns the message that a client parses, and the stop string."""
    names = [*SPECIAL, *pieces]

    def decode(ids):
        return "".join(names[token] for token in ids if token >= len(SPECIAL))

    def spell(ids):
        return "".join(names[token] for token in ids)

    said, parser, parts = Transcript(), ReplyParser(form), []
    for count, piece in enumerate(pieces, 1):
        if resuming or count == 1:
            state = said.unsettled, said.shown
            stream = TextStream(
                decode, said.tokens, stops, *state, spell=spell, form=form, answered=count - 1
            )
        token = names.index(piece)
        text = stream.end("stop", token) if count == len(pieces) else stream.push(token)
        event = Token(token, text, stream.holding, "stop" if stream.stopped or count == len(pieces) else None)
        said.add(event)
        parts += parser.push(event)
        if event.finish:
            return message_of(parts), stream.stop_string


@pytest.fixture(params=[False, True], ids=["undisturbed", "resumed at every token"])
def resuming(request):
    return request.param


@pytest.mark.parametrize("size", [1, 2, 3, 5, 11, 1000])
@pytest.mark.parametrize(
    ("text", "stop", "reasoning", "content", "arguments"),
    [
        ("<think>an END here</think>\n\nYes END no", "END", "an END here", "Yes ", []),
        ("<think>\none\ntwo\n</think>\n\nYes.\nNo", "\n", "one\ntwo", "Yes.", []),
        ("<think>E</think>ND EN END.", "END", "E", "ND EN ", []),
        ("No thought END.", "END", None, "No thought ", []),
        ("Last\n\n", "\n\n", None, "Last", []),
        (f"{CALL}So END.", "END", None, "So ", ['{"text": "a END b"}']),
        (f"<think>x</think>{CALL}\nSo\nNo", "\n", "x", "So", ['{"text": "a END b"}']),
    ],
)
def test_stop_strings_apply_to_the_answer_not_to_reasoning_or_calls(
    text, stop, reasoning, content, arguments, size, resuming
):
    pieces = [text[start : start + size] for start in range(0, len(text), size)]
    message, found = reply([*pieces, "<|im_end|>"], [stop], HERMES, resuming=resuming)
    assert (message.reasoning, message.content, found) == (reasoning, content, stop)
    assert [call.arguments for call in message.tool_calls] == arguments


def test_held_text_keeps_its_place_before_a_marker_that_is_a_special_token(resuming):
    pieces = (
        "<|channel|> analysis <|message|> END , E <|end|> <|start|> assistant <|channel|> final <|message|>"
    )
    message, found = reply(
        [*pieces.split(), "Yes", "EN", "D", "<|im_end|>"], ["END"], HARMONY, resuming=resuming
    )
    assert (message.reasoning, message.content, found) == ("END,E", "Yes", "END")


@pytest.mark.parametrize(
    ("pieces", "stop", "content", "stops"),
    [
        ("a <|im_start|> b", "<|im_start|>", "a", True),
        ("a <|im _start|> b", "<|im_start|>", "a", True),
        ("a b <|im_start|> us er c", "b<|im_start|>user", "a", True),
        ("a b <|im_start|> us ed", "b<|im_start|>user", "abused", False),
        ("a <|im_start|> b", "<|", "a", True),
        ("a b", "b<|im_end|>", "a", True),
        ("a <|im_start|> b", "start", "ab", False),
        ("a <|im_start|> b", "ab", "", True),
    ],
)
def test_a_stop_string_works_whatever_tokens_spell_it(pieces, stop, content, stops, resuming):
    message, found = reply([*pieces.split(), "<|im_end|>"], [stop], ReplyForm(), resuming=resuming)
    assert (message.content, found) == (content, stop if stops else None)
