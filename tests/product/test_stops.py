"""Stop strings in a session, and those of the checkpoint."""

import json

import anyio

from peerd.client import connect
from peerd.daemon import run_peer
from tests.models import save_tiny_llama

CHAT = [{"role": "user", "content": "Hi"}]
LETTER = "e"


def test_a_checkpoints_stop_string_ends_an_answer_but_not_the_reasoning_of_a_sessions_next_call(tmp_path):
    save_tiny_llama(tmp_path, blocks=1)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    (tmp_path / "generation_config.json").write_text(json.dumps({"stop_strings": [LETTER]}))
    vocabulary = json.loads((tmp_path / "tokenizer.json").read_text())["model"]["vocab"]
    options = {"max_new_tokens": 3, "temperature": 0, "logit_bias": {vocabulary[LETTER]: 100}}

    async def main():
        async with run_peer(str(tmp_path), listen="127.0.0.1:0") as peer, connect(peer.invite) as swarm:
            async with swarm.generate("Hi", **options) as stream:
                assert (await stream.text(), stream.result.finish_reason) == ("", "stop")
            async with swarm.session(64) as session:
                for messages in CHAT, None:
                    async with session.generate(messages=messages, **options) as stream:
                        assert await stream.text() == 3 * LETTER
                assert stream.message.reasoning == 6 * LETTER

    anyio.run(main)
