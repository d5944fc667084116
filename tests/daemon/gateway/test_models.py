"""The names that a gateway's model answers to."""

from types import SimpleNamespace

import pytest

from peerd.daemon.gateway.error_bodies import ApiError
from peerd.daemon.gateway.models import Models
from peerd.protocol.membership.models import nearest
from peerd.protocol.model import Manifest

QWEN = "Qwen/Qwen3-30B-A3B-GGUF:Q4_K_M"


def models(own, *aliases, others=()):
    served = [SimpleNamespace(manifest=Manifest(name, None, {"file": name})) for name in (own, *others)]
    entry = SimpleNamespace(text=None, max_length=100)
    opened = {model.manifest.digest: (SimpleNamespace(model=model), entry) for model in served}
    catalogue = SimpleNamespace(
        models=opened, served=served, live=[], own=next(iter(opened)), state=SimpleNamespace(follows=False)
    )
    catalogue.require_default = lambda: catalogue.own
    return Models(catalogue, dict.fromkeys(opened, (None, True)), aliases)


@pytest.mark.parametrize(
    ("own", "asked"),
    [
        ("ollama:qwen3:30b", "qwen3:30b"),
        ("ollama:qwen3", "qwen3:latest"),
        ("/models/qwen.gguf", "qwen"),
        ("/models/qwen.gguf", "Qwen.gguf"),
        (QWEN, QWEN.lower()),
        (QWEN, "qwen3-30b-a3b-gguf:q4_k_m"),
        (QWEN, "Qwen/Qwen3-30B-A3B-GGUF"),
        (QWEN, "QWEN3-30B-A3B-GGUF"),
    ],
)
def test_a_model_answers_to_its_name_in_any_case_with_or_without_its_owner(own, asked):
    assert models(own).resolve(asked).name == own


@pytest.mark.parametrize("asked", ["Other/Qwen3-30B-A3B-GGUF", "Qwen3-30B-A3B-GGUF:Q8_0", "Qwen", ":latest"])
def test_another_owners_model_or_quantisation_is_not_found(asked):
    with pytest.raises(ApiError, match=r"serves 'Qwen/.*', 'gpt-4o'. Its owner can add a name with --alias"):
        models(QWEN, "gpt-4o").resolve(asked)


def test_an_alias_is_listed_and_answers_under_its_own_name():
    assert [model.name for model in models(QWEN, "gpt-4o").listed] == [QWEN, "gpt-4o"]
    assert models(QWEN, "gpt-4o").resolve("GPT-4o").name == "gpt-4o"


def test_the_nearest_spelling_wins():
    assert [nearest(asked, ["a/tiny", "Tiny", "tiny"])[0] for asked in ("tiny", "TINY")] == ["tiny", "Tiny"]


def test_a_short_name_that_fits_two_models_is_refused_with_both():
    both = models(QWEN, others=[other := QWEN.replace("Q4_K_M", "Q8_0")])
    assert both.resolve("qwen3-30b-a3b-gguf:q8_0").info.manifest.name == other
    assert both.resolve(None).name == QWEN
    with pytest.raises(ApiError, match=r"could mean '.*Q4_K_M' or '.*Q8_0'"):
        both.resolve("qwen3-30b-a3b-gguf")
