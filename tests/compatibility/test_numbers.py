"""The kernel gives the release's bits.

Greedy tokens are the same on every processor, so they are recorded. Logits can be seen only as
log-probabilities, which NumPy rounds differently from one processor to the next, so those are compared live.
"""

import pytest

from tests.compatibility.asking import ask
from tests.compatibility.installations import CURRENT
from tests.compatibility.recording import QUANTIZATIONS, REQUEST, recorded


@pytest.mark.parametrize("quantization", QUANTIZATIONS)
def test_tokens_and_log_probabilities_are_the_releases(release, tiny_model, tmp_path, quantization):
    def answer(installation, name, cache):
        options = ["--blocks", "0:6", "--listen", "127.0.0.1:0", "--quantize", quantization]
        variables = {"XDG_CACHE_HOME": str(tmp_path / cache)}
        with installation.peer(tiny_model, tmp_path / name, *options, **variables) as peer:
            [answer] = ask(peer.wait_ready().invite, REQUEST)
        assert "kept weights cannot be used" not in peer.log
        assert answer["ids"] == recorded("tokens.json")[quantization]
        assert {len(each) for each in answer["logprobs"]} == {REQUEST["logprobs"]}
        return answer["logprobs"]

    released = answer(release, "released", cache="old-cache")
    assert answer(CURRENT, "fresh", cache="new-cache") == released
    if quantization != "none":
        assert any((tmp_path / "old-cache" / "peerd" / "quantized").iterdir())
        assert answer(CURRENT, "upgraded", cache="old-cache") == released
