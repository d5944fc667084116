"""What a peer asks of llama.cpp's engine. The native one stands in for it, and for a GPU."""

from types import SimpleNamespace

import pytest
import trio
from structlog.testing import capture_logs

from peerd.client.swarm import open_network
from peerd.client.visit import visit_swarm
from peerd.daemon import SetupError, host, preparing, run_peer, survey
from peerd.daemon.admin.commands import ask_peer
from peerd.engine import engines
from peerd.engine.hardware import devices
from peerd.protocol.membership.invite import parse_invites
from peerd.protocol.model import Blocks
from tests.engine.hardware.pretending import gpu, pretend_llamacpp, pretend_machine
from tests.tiny_gguf import save_tiny_gguf

OPTIONS = {"listen": "127.0.0.1:0", "max_length": 64}


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return save_tiny_gguf(tmp_path_factory.mktemp("gguf") / "tiny.gguf")


@pytest.fixture
def loads(monkeypatch):
    made = []

    def load_engine(checkpoint, blocks, options, progress, cache_bytes=None):
        if options.device == "vulkan:9":
            raise SetupError("it broke")
        engine = engines.load_engine(checkpoint, blocks, engines.EngineOptions(1), progress)
        made.append(load := SimpleNamespace(options=options, cache_bytes=cache_bytes, closes=0))
        engine.close = lambda: setattr(load, "closes", load.closes + 1)
        return engine

    monkeypatch.setattr(host, "load_engine", load_engine)
    monkeypatch.setattr(preparing, "load_engine", load_engine)
    monkeypatch.setattr(devices, "WORKING_BYTES", 0)
    monkeypatch.setattr(devices, "WORKING_FRACTION", 0)
    pretend_llamacpp(monkeypatch)
    return made


async def examined(peer):
    (invite,) = parse_invites([peer.invite])
    async with open_network(invite.key) as network:
        return (await visit_swarm(network, [invite.contact])).examination


async def test_a_small_gpu_offers_the_ram_too(file, loads, monkeypatch):
    pretend_llamacpp(monkeypatch, gpu("vulkan:0", 200_000))
    with capture_logs() as logs:
        async with run_peer(file, memory="50MB", **OPTIONS) as peer:
            (record,) = (await examined(peer)).live
    (choice,) = [line for line in logs if line["event"] == "chose an engine"]
    assert (choice["engine"], choice["log_level"]) == ("llamacpp", "info") and "CPU" in choice["reason"]
    (offered,), (span,), (load,) = record.intent.offer.devices, record.spans, loads
    assert (offered.memory, span.span.blocks) == (
        50_200_000,
        Blocks(0, 4),
    ) and offered.bytes_per_second < 1e12
    assert (load.options.device, load.options.device_bytes) == ("vulkan:0", 200_000)
    assert load.cache_bytes == span.span.cache_bytes


async def test_each_engine_is_closed_when_it_is_given_up(file, loads, tmp_path):
    async with run_peer(file, draft=str(file), state_dir=tmp_path, **OPTIONS):
        for command in ("pause", "resume"):
            await trio.to_thread.run_sync(ask_peer, tmp_path, command, object)
        assert [load.closes for load in loads] == [0, 1, 0] and all(load.cache_bytes for load in loads)
    assert [load.closes for load in loads] == [1, 1, 1]


async def test_a_failed_load_closes_its_sibling(file, loads, monkeypatch):
    pretend_llamacpp(monkeypatch, gpu("vulkan:0", 600_000), gpu("vulkan:9", 600_000))
    with pytest.raises(SetupError, match="it broke"):
        async with run_peer(file, blocks="0:4", **OPTIONS):
            pass
    assert [load.closes for load in loads] == [1]


async def test_a_model_that_cannot_be_cut_is_held_whole_or_refused(file, loads, monkeypatch):
    for module in (preparing, survey):
        monkeypatch.setattr(module, "whole_only", lambda *_: "no cut is proven")
    for options, message in [({"blocks": "0:2"}, "Leave out --blocks"), ({"memory": "600KB"}, "Raise --mem")]:
        with pytest.raises(SetupError, match=f"only whole: no cut is proven.*{message}"):
            async with run_peer(file, **OPTIONS | options):
                pass
    async with run_peer(file, **OPTIONS) as peer:
        (record,) = (await examined(peer)).live
    assert (peer.blocks, record.intent.offer.movable, len(loads)) == (Blocks(0, 4), False, 1)


async def test_a_peer_tells_the_doctor_of_the_gpu_that_it_cannot_use(file, monkeypatch, tmp_path):
    pretend_machine(monkeypatch, tmp_path, driver=580)
    pretend_llamacpp(monkeypatch, unavailable="it is absent")
    async with run_peer(file, **OPTIONS) as peer:
        (report,) = (await examined(peer)).reports.values()
    assert [(each.name, each.reason) for each in report.unused_gpus] == [("NVIDIA", "it is absent")]
