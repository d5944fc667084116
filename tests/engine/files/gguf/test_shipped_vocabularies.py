"""The real vocabularies in llama.cpp's tree, with the ids that its own tests expect."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from peerd.protocol.requests.chat import ReplyForm
from peerd.protocol.requests.options import check_options
from peerd.protocol.text.streaming import Detokenizer
from tests.engine.files.gguf.vocabularies import greeting, opened, shipped, shipped_path

# Each one's start token, if a text gets one, and its end tokens.
MODELS = {
    "llama-spm": ([1], {"</s>"}),
    "llama-bpe": ([128000], {"<|end_of_text|>", "<|eot_id|>"}),
    "deepseek-llm": ([100000], {"<｜end▁of▁sentence｜>"}),
    "deepseek-coder": ([32013], {"<｜end▁of▁sentence｜>"}),
    "phi-3": ([1], {"<|endoftext|>", "<|end|>"}),
    "qwen2": ([], {"<|endoftext|>", "<|im_end|>"}),
    "qwen35": ([], {"<|endoftext|>", "<|im_end|>"}),
    "refact": ([], {"<|endoftext|>", "<fim_pad>", "<reponame>"}),
    "starcoder": ([], {"<|endoftext|>", "<fim_pad>"}),
    "falcon": ([], {"<|endoftext|>"}),
    "gpt-2": ([], {"<|endoftext|>"}),
    "gemma-4": ([2], {"<eos>", "<turn|>", "<|tool_response>"}),
}


@pytest.fixture(scope="module")
def models():
    """Each is loaded once."""
    loaded = {}

    def load(name):
        if name not in loaded:
            path = shipped_path(name)
            prompts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")
            answers = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
            assert len(prompts) >= len(answers) > 40
            info, text = opened(shipped(name))
            cases = list(zip(prompts, answers, strict=False))
            loaded[name] = SimpleNamespace(info=info, text=text, cases=cases)
        return loaded[name]

    return load


@pytest.mark.parametrize("name", MODELS)
def test_ids_equal_those_of_llama_cpp(models, name):
    model = models(name)
    for prompt, ids in model.cases:
        assert model.text.encode(prompt, first=False) == ids, prompt


@pytest.mark.parametrize("name", MODELS)
def test_ids_stream_back_to_their_text(models, name):
    model = models(name)
    for prompt, ids in model.cases:
        assert model.text.decode(ids) == prompt
        assert "".join(map(Detokenizer(model.text.decode, []).push, ids)) == prompt


@pytest.mark.parametrize("name", MODELS)
def test_start_and_end_tokens(models, name):
    model, (start, ends) = models(name), MODELS[name]
    assert model.text.encode("Hi", first=True) == start + model.text.encode("Hi", first=False)
    assert {model.text.piece(token).decode() for token in model.info.end_tokens} == ends
    assert model.text.decode(sorted(model.info.end_tokens)) == ""


@pytest.mark.parametrize(
    ("name", "last_pieces"),
    [
        ("phi-3", "<s>,<|user|>, Hi,<|end|>,<|assistant|>"),
        ("qwen2", "<|im_start|>,user,\n,Hi,<|im_end|>,\n,<|im_start|>,assistant,\n"),
        ("gemma-4", "<bos>,<|turn>,user,\n,Hi,<turn|>,\n,<|turn>,model,\n"),
    ],
)
def test_a_chat_goes_through_the_files_template(models, name, last_pieces):
    text = models(name).text
    pieces = [text.piece(token).decode() for token in text.encode(greeting(text), first=False)]
    assert last_pieces in ",".join(pieces)


@pytest.mark.parametrize("name", ["qwen2", "gemma-4"])
def test_html_is_not_taken_for_an_end_token(models, name):
    text = models(name).text
    assert text.decode(text.encode("<s>old</s>", first=False)) == "<s>old</s>"


@pytest.mark.parametrize("name", ["llama-spm", "refact"])
def test_a_grammar_leads_to_its_one_answer(models, name):
    model = models(name)
    options = check_options({"json_schema": {"const": "é 🦙"}})
    follower = model.text.follower(model.text.grammar(options, ReplyForm(), lambda: None), lambda: None)
    ids = []
    while not model.info.end_tokens & set(allowed := follower.allowed(ids).tolist()):
        ids.append(max(allowed, key=lambda token: len(model.text.piece(token).strip())))
        assert len(ids) < 20
    assert model.text.decode(ids).strip() == '"é 🦙"'
