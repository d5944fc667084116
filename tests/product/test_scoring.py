"""A real model's prompt scores and endings, through a peer and its client."""

import anyio
import pytest
import torch
import transformers

from bench.swarm import local_swarm
from peerd.client import InvalidRequest, PromptScores, connect
from tests.models import CHAT_MODEL

PROMPT = "<|im_start|>user\n" + "The capital of France is Paris, 巴黎 🙂.  " * 9
CHAT = [{"role": "user", "content": "Say hi."}]


@pytest.fixture(scope="module")
def ask():
    async def answer(invite, prompt, options):
        async with connect(invite) as client, client.generate(prompt, temperature=0, **options) as stream:
            return [event async for event in stream.events()], stream.result

    with local_swarm(CHAT_MODEL) as swarm:
        swarm.start("auto")
        yield lambda prompt=None, **options: anyio.run(answer, swarm.invite, prompt, options)


def test_prompt_log_probabilities_are_those_of_transformers_cached_or_not(ask):
    ids = transformers.AutoTokenizer.from_pretrained(CHAT_MODEL).encode(PROMPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(CHAT_MODEL, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
    for prompt in PROMPT, ids:
        events, done = ask(prompt, prompt_logprobs=2, max_new_tokens=0)
        first, *rest = (
            token for event in events if isinstance(event, PromptScores) for token in event.tokens
        )
        assert "".join(token.text for token in (first, *rest)) == PROMPT
        assert first.logprob is None
        own = torch.tensor([token.logprob.logprob for token in rest])
        top = torch.tensor([[rival.logprob for rival in token.top_logprobs] for token in rest])
        torch.testing.assert_close(own, expected[range(len(rest)), ids[1:]], atol=1e-3, rtol=0)
        torch.testing.assert_close(top, expected.topk(2).values, atol=1e-3, rtol=0)
    assert done.cached_tokens == len(ids) > 128


def test_an_answer_goes_on_to_its_least_length_and_stops_at_a_special_tokens_name(ask):
    _, plain = ask(messages=CHAT, max_new_tokens=40)
    length = plain.completion_tokens
    assert plain.finish_reason == "stop"
    assert (
        ask(messages=CHAT, min_new_tokens=length + 2, max_new_tokens=length + 2)[1].finish_reason == "length"
    )
    _, named = ask(messages=CHAT, max_new_tokens=40, ignore_eos=True, stop="<|im_end|>")
    assert (named.text, named.completion_tokens, named.stop_string) == (plain.text, length, "<|im_end|>")


def test_a_suffix_is_refused_on_a_model_that_cannot_fill_a_gap(ask):
    with pytest.raises(InvalidRequest, match="suffix needs a model"):
        ask("", suffix="return x")
