"""The names that a gateway's model answers to."""

from types import SimpleNamespace

import pytest

from peerd.daemon.gateway.models import Models


@pytest.mark.parametrize(
    ("own", "asked"),
    [("ollama:qwen3:30b", "qwen3:30b"), ("/models/qwen.gguf", "qwen"), ("/models/qwen.gguf", "qwen.gguf")],
)
def test_a_gguf_model_answers_to_the_name_that_other_programs_give_it(own, asked):
    assert Models(SimpleNamespace(manifest=SimpleNamespace(name=own)), list).resolve(asked) == (own, {})
