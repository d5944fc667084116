"""Two models in one swarm of real peers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.swarm import local_swarm
from peerd.client import connect
from tests.daemon.gateway.calling import plain_client
from tests.models import save_tiny_llama
from tests.product.harness import GREEDY, events_of, run, status_at, swarmctl, token_ids

ASKING = ["generate", "Once", "--temperature", "0", "--ignore-eos", "--max-new-tokens", "12", "--json"]
HTTP = ["--http", "127.0.0.1:0"]


@pytest.fixture(scope="module")
def other_model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("other") / "Other", blocks=4, seed=1)


def answer(peer, *options):
    done = events_of(swarmctl(*ASKING, "--state-dir", peer.state_dir, *options).stdout)[-1]
    assert done["type"] == "done", done
    return done["text"]


def gateway_of(peer):
    return plain_client(next(word for word in peer.log.split() if word.startswith("url="))[4:])


def complete(http, **fields):
    body = {"prompt": "Once", "max_tokens": 12, **GREEDY, **fields}
    return http.post("/v1/completions", json=body).raise_for_status().json()["choices"][0]["text"]


async def test_each_model_is_right_at_either_entry(swarm, tiny_model, other_model):
    [first] = swarm.start("0:6", options=(*HTTP, "--name", "desk"))
    with local_swarm(other_model) as alone:
        expected = {"Other": answer(*alone.start("0:4")), tiny_model.name: answer(first)}
    assert len(set(expected.values())) == 2
    refusal = run("peerd", other_model, "--join", first.invite, "--state-dir", first.state_dir / "refused")
    assert refusal.returncode == 1 and "--new-model" in refusal.stderr
    [away] = swarm.start("none")
    away.kill()
    second = swarm.launch("0:4", "--new-model", *HTTP, model=other_model).wait_ready()
    away.command[1] = str(other_model)  # which its state folder has never heard of
    away.launch()

    for peer in (first, second):
        with gateway_of(peer) as http:
            listed = [model["id"] for model in http.get("/v1/models").json()["data"]]
            assert listed == [str(tiny_model), str(other_model)]
            assert {name: complete(http, model=name) for name in expected} == expected
            assert complete(http) == expected[tiny_model.name]
    assert answer(first, "--model", "other") == expected["Other"]
    status = json.loads(swarmctl("status", "--join", first.invite, "--model", "other", "--json").stdout)
    assert (status["model"], status["blocks"], status["ready"]) == (str(other_model), 4, True)
    assert {peer["id"]: peer["model"] for peer in status["peers"]}[first.id] == str(tiny_model)
    unknown = swarmctl("generate", "Once", "--join", first.invite, "--model", "third")
    assert unknown.returncode == 2 and str(other_model) in unknown.stderr

    away.wait_ready()
    async with connect(second.invite) as client, connect(first.invite, model="other") as bound:
        ids = await token_ids(client, "Once", model="Other", max_new_tokens=5, **GREEDY)
        assert ids == await token_ids(bound, "Once", max_new_tokens=5, **GREEDY)
        assert ids != await token_ids(client, "Once", max_new_tokens=5, **GREEDY)


def test_serve_moves_three_followers_and_back_with_no_request_lost(swarm, tiny_model, other_model, tmp_path):
    [founder] = swarm.start("none", options=(*HTTP,))
    nobody = swarmctl("serve", other_model, "--state-dir", founder.state_dir)
    assert nobody.returncode == 2 and "follows" in nobody.stderr
    followers = [swarm.launch("auto", "--memory", "6MB", "--threads", "1", model="") for _ in range(3)]
    ids = sorted(peer.wait_ready().id for peer in followers)
    large = save_tiny_llama(tmp_path / "large", blocks=4, intermediate_size=16384)
    assert "does not fit" in swarmctl("serve", large, "--state-dir", founder.state_dir).stderr

    stop, answers = threading.Event(), []

    def keep_asking():
        while not stop.wait(0.1):
            answers.append(complete(http))

    with gateway_of(founder) as http, ThreadPoolExecutor() as pool:
        expected, asking = [complete(http)], pool.submit(keep_asking)
        try:
            for name, model, at in (
                (other_model, other_model, founder),
                (tiny_model.name, tiny_model, followers[0]),
            ):
                served = json.loads(swarmctl("serve", name, "--state-dir", at.state_dir, "--json").stdout)
                assert (served["model"], sorted(served["followers"])) == (str(model), ids)
                assert status_at(founder).model == str(model)
                expected.append(complete(http, model=model.name))
        finally:
            stop.set()
        asking.result()
    assert expected[0] == expected[2] != expected[1] and set(answers) == set(expected)
