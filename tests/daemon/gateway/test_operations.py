"""Metrics, probes and the page's data, on simulated machines. `tests/page` reaches them over HTTP."""

import json
import re
from pathlib import Path

import trio
from prometheus_client.parser import text_string_to_metric_families
from starlette.requests import Request

from peerd.actors.placing.claims import Claims
from peerd.daemon.gateway.metrics import Metrics
from peerd.daemon.gateway.operations import operations_routes
from peerd.daemon.gateway.survey import Survey
from peerd.protocol import limits
from peerd.protocol.lifetime import running
from tests.simulation.fake_model import MODEL
from tests.simulation.swarm import simulated

HEAD, TAIL, WHOLE = (0, 3), (3, 6), (0, 6)


class Operator:
    def __init__(self, peer):
        metrics, entry = Metrics(), peer.sessions.entry
        object.__setattr__(entry.settings, "report", metrics.report)
        self._endpoints = {
            route.path: route.endpoint for route in operations_routes(peer.world, peer.catalogue, metrics)
        }

    async def get(self, path):
        response = await self._endpoints[path](Request({"type": "http", "headers": []}))
        return response.status_code, response.body.decode()

    async def scrape(self):
        families = text_string_to_metric_families((await self.get("/metrics"))[1])
        samples = [sample for family in families for sample in family.samples]
        return {" ".join([s.name.removeprefix("peerd_"), *s.labels.values()]): s.value for s in samples}


async def read(survey):
    return await survey.read(MODEL.manifest.digest)


@simulated
async def test_metrics_count_a_failover_a_refusal_and_their_tokens(swarm):
    entry, *_ = await swarm.add_peers(HEAD, TAIL, TAIL)
    operator, client = Operator(entry), await swarm.add_client()
    request = client.generate([5, 6, 7], max_new_tokens=40)
    await request.until(tokens=5)
    swarm.holder(request, 5).kill()
    await request.assert_reference()
    await client.generate([5], max_new_tokens=MODEL.context).end()
    await trio.sleep(10)

    seen = await operator.scrape()
    expected = {
        "requests_total done": 1,
        "requests_total too_long": 1,
        "requests_total busy": 0,
        "reroutes_total": 1,
        "completion_tokens_total": 40,
        "time_to_first_token_seconds_count": 1,
        "time_per_token_seconds_count": 1,
        "queue_wait_seconds_count": 1,
        "peers serving": 2,
        "cache_reserved_bytes": 0,
        "cache_total_bytes": entry.cache_bytes,
    }
    assert {name: seen[name] for name in expected} == expected
    assert seen["cache_prefix_bytes"] > 0
    assert seen["queue_wait_seconds_sum"] < seen["time_to_first_token_seconds_sum"]


@simulated
async def test_metrics_show_a_request_that_waits_for_cache(swarm):
    entry = await swarm.add_peer(WHOLE, tokens=100, seconds=0.1)
    operator, client = Operator(entry), await swarm.add_client()
    await client.generate([5], max_new_tokens=80).until(tokens=1)
    client.generate([6], max_new_tokens=80)
    await trio.sleep(1)
    seen = await operator.scrape()
    assert (seen["sessions"], seen["queue_length"], seen["legs"]) == (2, 1, 1)
    assert seen["cache_reserved_bytes"] > entry.cache_bytes / 2


def test_the_manual_lists_every_metric():
    page = (Path(__file__).parents[3] / "docs" / "monitoring.md").read_text()
    families = [family for family in Metrics().registry.collect() if family.name.startswith("peerd_")]
    served = {(family.name + "_total" * (family.type == "counter"), family.type) for family in families}
    assert set(re.findall(r"^\| `(peerd_\w+)` \| (\w+) \|", page, re.MULTILINE)) == served


@simulated
async def test_a_peer_is_healthy_throughout_but_ready_only_with_all_blocks_and_no_drain(swarm):
    entry = await swarm.add_peer(HEAD)
    operator = Operator(entry)

    async def readiness():
        await trio.sleep(1)
        assert (await operator.get("/health"))[0] == 200
        status, body = await operator.get("/ready")
        return status, json.loads(body).get("reason")

    assert await readiness() == (503, "no peer serves blocks 3:6")
    assert (await operator.scrape())["missing_blocks"] == 3
    await swarm.add_peer(TAIL)
    assert await readiness() == (200, None)
    claims = Claims(entry.world)
    async with running(claims.run):
        claims.state(stopping=True)
        assert await readiness() == (503, "this peer is draining")


@simulated
async def test_the_page_lists_the_sessions_of_every_entry_on_their_routes(swarm):
    head, tail = await swarm.add_peers(HEAD, TAIL, seconds=0.05)
    requests = [(await swarm.add_client(peer)).generate([5], max_new_tokens=50) for peer in (tail, head)]
    for request in requests:
        await request.until(tokens=1)
    async with running((survey := Survey(head.world, head.catalogue)).run):
        shown = (await read(survey)).sessions
    assert [(each.entry, each.session.id) for each in shown] == [
        (head.name, requests[1].message.session),
        (tail.name, requests[0].message.session),
    ]
    assert [leg.peer for leg in shown[1].session.legs] == [head.name, tail.name]


@simulated
async def test_many_viewers_cost_the_swarm_no_more_than_one_and_none_cost_nothing(swarm, monkeypatch):
    entry, _ = await swarm.add_peers(HEAD, TAIL)
    rounds, gather = [], Survey._gather

    async def view():
        for _ in range(100):
            assert (await read(survey)).status.ready
            await trio.sleep(0.05)

    with monkeypatch.context() as patch:
        patch.setattr(Survey, "_gather", lambda *arguments: rounds.append(1) or gather(*arguments))
        async with running((survey := Survey(entry.world, entry.catalogue)).run):
            async with trio.open_nursery() as nursery:
                for _ in range(5):
                    nursery.start_soon(view)
            await trio.sleep(30)
    assert 2 < len(rounds) <= 1 + 5 / limits.SURVEY_SECONDS


@simulated
async def test_a_frozen_peer_delays_no_viewer_and_is_soon_shown_as_gone(swarm):
    entry, sleeper = await swarm.add_peers(HEAD, TAIL)
    sleeper.freeze()
    async with running((survey := Survey(entry.world, entry.catalogue)).run):
        for _ in range(8):
            with trio.fail_after(0.5):
                status = (await read(survey)).status
            await trio.sleep(1)
    assert ([peer.id for peer in status.gone], status.ready) == ([sleeper.name], False)


@simulated
async def test_a_distant_peers_link_is_the_slowest_stage(swarm):
    swarm.internet.delays["peer1"] = 0.1
    entry, far = await swarm.add_peers(HEAD, TAIL)
    await (await swarm.add_client(entry)).generate([5, 6, 7], max_new_tokens=40).end()
    await trio.sleep(30)
    async with running((survey := Survey(entry.world, entry.catalogue)).run):
        await read(survey)
        await trio.sleep(0.8)
        slowest = (await read(survey)).slowest
    assert {slowest.peer, slowest.receiver} == {entry.name, far.name}
    assert 0.05 < slowest.seconds <= slowest.token_seconds / 2
