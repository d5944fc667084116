"""A peer of the release and a current one serve one route, to the clients of both."""

import json
import random
import re
from pathlib import Path
from typing import NamedTuple

import httpx
import jsonschema
import pytest
import torch

from bench.swarm import PeerProcess
from peerd.research import swarm_model
from tests.compatibility.asking import ask
from tests.compatibility.installations import CURRENT, RELEASE_COMMIT, ROOT, output_of
from tests.models import TINY_VOCABULARY
from tests.product.harness import GREEDY, PATIENCE_SECONDS, events_of, wait_until

OPTIONS = ("--listen", "127.0.0.1:0", "--http", "127.0.0.1:0")
SIDES = ["release", "current"]
# At 512 bytes a token, its activations are many times what wire 2 sends whole, or before it awaits credit.
PROMPT_TOKENS = 700
MESSAGES = [{"role": "user", "content": "The capital of France?"}]
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 8}, "sure": {"type": "boolean"}},
    "required": ["city", "sure"],
    "additionalProperties": False,
}
EVERY_OPTION = {
    "token_ceiling": 24,
    "temperature": 0.8,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "presence_penalty": 0.2,
    "logprobs": 3,
    "seed": 7,
    "stop": ["never said"],
    "ignore_eos": True,
    "speculate": False,
}
ROUTES = {
    "/": None,
    "/health": None,
    "/ready": None,
    "/metrics": None,
    "/swarm": None,
    "/v1/models": None,
    "/v1/models/{model}": None,
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 4},
    "/v1/completions": {"prompt": "Once upon a time", "max_tokens": 4},
    "/v1/responses": {"input": "Once upon a time", "max_output_tokens": 4},
}


class Mixed(NamedTuple):
    peers: dict[str, PeerProcess]  # by side
    route: list[str]


@pytest.fixture(scope="module")
def installations(release):
    return {"release": release, "current": CURRENT}


@pytest.fixture(scope="module")
def alone(tiny_model, tmp_path_factory):
    with CURRENT.peer(tiny_model, tmp_path_factory.mktemp("alone"), "--blocks", "0:6", *OPTIONS) as peer:
        yield peer.wait_ready()


@pytest.fixture(scope="module", params=[SIDES, SIDES[::-1]], ids="-then-".join)
def mixed(request, installations, tiny_model, tmp_path_factory):
    """The side with the first blocks starts the swarm, and the other joins with its invite."""

    def peer(side, *options):
        return installations[side].peer(tiny_model, tmp_path_factory.mktemp(side), *options, *OPTIONS)

    with (
        peer(request.param[0], "--blocks", "0:3") as first,
        peer(request.param[1], "--blocks", "3:6", "--join", first.wait_ready().invite) as last,
    ):
        last.wait_ready()
        wait_until(
            lambda: all(CURRENT.status("--state-dir", each.state_dir)["ready"] for each in (first, last))
        )
        yield Mixed(dict(zip(request.param, (first, last), strict=True)), [first.id, last.id])


def test_the_release_runs_its_own_code(release):
    """Its programs and this Python share an environment, in which no module may come from the checkout."""
    script = (  # the paths are the release's, and stay when modules move
        "import sys, peerd.cli.serve, peerd.daemon.peer, peerd.client, peerd.engine.native\n"
        "for name, module in sys.modules.items():\n"
        "    if name.startswith('peerd.'): print(module.__file__)\n"
        "print(*peerd.__path__, sep='\\n')"
    )
    files = [Path(line) for line in release.run("python", "-c", script).splitlines()]
    assert all(file.is_relative_to(release.programs.parent) for file in files)
    [version] = [file for file in files if file.name == "version.py"]
    assert version.read_text() == output_of("git", "show", f"{RELEASE_COMMIT}:protocol/version.py", cwd=ROOT)
    for program in ("peerd", "swarmctl"):
        assert str(release.programs / "python") in (release.programs / program).read_text()


@pytest.mark.parametrize("client", SIDES)
@pytest.mark.parametrize("entry", SIDES)
def test_the_answers_are_those_of_one_current_peer(mixed, alone, installations, entry, client):
    # A prompt of its own, or the legs would have it cached and send nothing.
    prompt = random.Random(entry + client).choices(range(TINY_VOCABULARY), k=PROMPT_TOKENS)
    requests = [
        {"prompt": prompt, "max_new_tokens": 16, "logprobs": 5, **GREEDY},
        {"messages": MESSAGES, "json_schema": SCHEMA, "max_new_tokens": 100, "seed": 1},
        {"prompt": "Once upon a time", **EVERY_OPTION},
    ]
    *answers, refusal = installations[client].ask(
        mixed.peers[entry].invite, *requests, {"prompt": "Hello", "max_new_tokens": 10**6}
    )
    for answer, expected in zip(answers, ask(alone.invite, *requests), strict=True):
        assert answer.get("routes") == [mixed.route], answer
        assert answer["confirmed"] == [True, True]
        for part in ("ids", "logprobs", "text"):
            assert answer[part] == expected[part]
    assert answers[0]["cached"] == 0
    jsonschema.validate(json.loads(answers[1]["text"]), SCHEMA)
    assert refusal["error"] == "too_long"


def test_a_new_option_needs_a_current_peer_only_for_the_last_block(mixed, alone):
    request = {"prompt": "Once upon", "typical_p": 0.5, "prompt_logprobs": 1, "seed": 1, "max_new_tokens": 8}
    [answer] = ask(mixed.peers["current"].invite, request)
    if mixed.route[-1] == mixed.peers["current"].id:
        assert answer["ids"] == ask(alone.invite, request)[0]["ids"]
    else:
        assert answer["error"] == "no_route"
        assert "typical_p needs a newer peerd" in answer["message"]


def test_either_side_follows_the_grammar_that_forbids_calls(mixed, alone, installations):
    request = {"messages": MESSAGES, "tools": [{"name": "f"}], "tool_choice": "none", "max_new_tokens": 8}
    request |= GREEDY
    [answer] = installations["release"].ask(mixed.peers["current"].invite, request)
    assert answer["ids"] == ask(alone.invite, request)[0]["ids"]
    assert ask(mixed.peers["release"].invite, request)[0]["ids"]  # which leaves the tools out of the prompt


def test_hidden_states_and_gradients_cross_the_route(mixed, alone):
    def gradient(peer):
        hidden = torch.randn(1, 100, 128, generator=torch.Generator().manual_seed(0), requires_grad=True)
        with swarm_model(peer.invite, timeout=PATIENCE_SECONDS) as model:
            model.blocks(hidden).square().sum().backward()
        return hidden.grad

    expected = gradient(alone)
    for entry in mixed.peers.values():
        assert torch.equal(gradient(entry), expected)


def keys_in(value, path=""):
    """The path of every key in some JSON."""
    if isinstance(value, dict):
        return {found for key in value for found in {f"{path}.{key}"} | keys_in(value[key], f"{path}.{key}")}
    return {found for item in value for found in keys_in(item, path)} if isinstance(value, list) else set()


def test_swarmctl_works_on_a_local_peer_of_the_other_side_and_keeps_its_json(mixed, release):
    def output(installation, peer, *command):
        return events_of(installation.run("swarmctl", *command, "--json", "--state-dir", peer.state_dir))

    generate = ["generate", "Hello", "--max-new-tokens", "2", "--temperature", "0", "--no-speculate"]
    for command in (["status"], ["invite"], ["sessions"], generate):
        old, new = (
            output(release, mixed.peers["current"], *command),
            output(CURRENT, mixed.peers["release"], *command),
        )
        assert set() < keys_in(old) <= keys_in(new)


def names_in(response):
    assert response.status_code == 200, response.text
    if response.url.path == "/metrics":
        # Those that end in _created appear only with their first sample.
        return set(re.findall(r"^# TYPE (peerd\S+(?<!_created) \w+)", response.text, re.MULTILINE))
    media_type = response.headers["content-type"]
    return {media_type} | (keys_in(response.json()) if "json" in media_type else set())


def test_the_http_routes_keep_their_fields_and_metrics(mixed):
    def answers(side):
        url = mixed.peers[side].url
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as http:
            model = http.get("/v1/models").json()["data"][0]["id"]
            return {
                path: names_in(
                    http.post(path, json=body | GREEDY) if body else http.get(path.format(model=model))
                )
                for path, body in ROUTES.items()
            }

    old, new = answers("release"), answers("current")
    assert all(old.values())
    assert {path: old[path] - new[path] for path in ROUTES} == {path: set() for path in ROUTES}
