"""LiteLLM and the Vercel AI SDK. OpenAI's own package is tested with the gateway."""

import json

import pytest

from tests.clients.running import HERE, INSTALLED, run
from tests.dialects import WEATHER
from tests.scripted import ANSWER, ARGUMENTS


def test_litellm_streams_calls_a_tool_and_knows_an_overlong_prompt(url, tmp_path):
    python = INSTALLED / "litellm" / "bin" / "python"
    output = run(python, HERE / "with_litellm.py", url, json.dumps(WEATHER), home=tmp_path)
    seen = json.loads(output.splitlines()[-1])
    assert len(seen["pieces"]) > 2 and "".join(seen["pieces"]) == ANSWER
    assert (seen["call"], seen["answer"]) == (["weather", ARGUMENTS], ANSWER)
    assert "shorten" in seen["overlong"]


@pytest.mark.parametrize("provider", ["openai", "openai-compatible"])
def test_vercels_sdk_streams_calls_a_tool_and_gets_a_record(url, tmp_path, provider):
    script = (HERE / "with_vercel.mjs").read_text()
    where = {"home": tmp_path, "cwd": INSTALLED / "node"}
    seen = json.loads(run("node", "--input-type=module", stdin=script, **where, URL=url, PROVIDER=provider))
    assert len(seen["pieces"]) > 2 and "".join(seen["pieces"]) == seen["second"] == ANSWER
    assert seen["calls"] == [ARGUMENTS] and "Rain" in json.dumps(seen["lastRequest"])
    assert seen["steps"] == [["tool-calls", ""], ["stop", ANSWER]]
    assert seen["object"] == {"votes": {}} and "propertyNames" in json.dumps(seen["sent"])
    assert ("item_reference" in json.dumps(seen["sent"])) == (provider == "openai")
