"""Forms and messages pass between today's code and the first release's own."""

import json

import msgspec

from peerd.protocol.requests.chat import ChatMessage, ReplyForm
from tests.compatibility.installations import install_release
from tests.engine.chat.real_templates import END, FORMAT_OF, ONE_OF_EACH, parse, text_of, tokens_of
from tests.engine.chat.test_real_templates import TOOLS, own_answer

# As its client, it parses a reply. As its entry, it reads a message and writes a form.
RELEASE = """
import json, sys, msgspec
from peerd.protocol.chat import ChatMessage, ReplyForm
from peerd.protocol.events import Token
from peerd.protocol.replies import ReplyParser, message_of

for sent, tokens in json.load(open(sys.argv[1])):
    form, message = msgspec.msgpack.decode(bytes.fromhex(sent), type=tuple[ReplyForm, ChatMessage])
    parser = ReplyParser(form)
    parts = [part for id, text, end in tokens for part in parser.push(Token(id, text, finish=end))]
    print(msgspec.msgpack.encode((form, message, message_of(parts))).hex())
"""


def test_it_reads_the_formats_that_it_knew_as_we_do_and_the_others_as_content(tmp_path):
    cases, sent = [], []
    for name in ONE_OF_EACH:
        form, answer, meant = own_answer(name, 1, tools=TOOLS)
        tokens = tokens_of(text_of(name), text_of(name).encode(answer, first=False))
        cases.append((name, form, meant, tokens))
        pieces = [(token.id, token.text, None) for token in tokens]
        sent.append((msgspec.msgpack.encode((form, meant)).hex(), [*pieces, (END, "", "stop")]))
    (tmp_path / "sent").write_text(json.dumps(sent))
    lines = install_release().run("python", "-I", "-c", RELEASE, tmp_path / "sent").splitlines()
    for (name, form, meant, tokens), line in zip(cases, lines, strict=True):
        its_form, returned, read = msgspec.msgpack.decode(
            bytes.fromhex(line), type=tuple[ReplyForm, ChatMessage, ChatMessage]
        )
        ours = parse(form, tokens)
        assert returned == meant
        assert parse(its_form, tokens) == read, name
        if FORMAT_OF[name] in (None, "hermes", "llama", "mistral-list", "mistral-args"):
            assert read.tool_calls == ours.tool_calls != (), name
        else:
            assert "if a < b" in read.content, name
        if FORMAT_OF[name] in ("granite", "qwen-xml", "glm"):
            assert read.reasoning == ours.reasoning, name
