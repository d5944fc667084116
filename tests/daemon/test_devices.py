"""One peer with a span on each of several devices. Here they are all the CPU, with little room on each."""

import pytest

from peerd.client import Route, connect
from peerd.daemon import SetupError, run_peer, survey
from peerd.engine.hardware.devices import Device
from peerd.protocol.model import Blocks
from tests.engine.torch.checkpoints import edit_tensors
from tests.models import save_tiny_llama

REQUEST = {"max_new_tokens": 20, "seed": 1, "ignore_eos": True}
OPTIONS = {"listen": "127.0.0.1:0", "max_length": 64}


def pretend(monkeypatch, *free_bytes):
    monkeypatch.setattr(survey, "choose_devices", lambda *_: [Device("cpu", free) for free in free_bytes])


async def answer(model, **options):
    async with run_peer(model, **OPTIONS | options) as peer, connect(peer.invite) as swarm:
        async with swarm.generate("Once upon a time", **REQUEST) as stream:
            (route,) = [event async for event in stream.events() if isinstance(event, Route)]
        return peer.blocks, [(leg.start, leg.end) for leg in route.legs], stream.result.text


async def test_devices_fill_in_order_and_answer_as_one(tiny_model, monkeypatch):
    _, _, whole = await answer(tiny_model)
    pretend(monkeypatch, 780_000, 1_000, 780_000, None, 780_000)
    assert await answer(tiny_model) == (Blocks(0, 6), [(0, 2), (2, 4), (4, 6)], whole)


async def test_blocks_that_all_devices_together_cannot_hold_are_refused(tiny_model, monkeypatch):
    pretend(monkeypatch, 780_000, 780_000)
    with pytest.raises(SetupError, match="blocks 2:6 need"):
        await answer(tiny_model, blocks="0:6")


async def test_an_absent_device_is_named(tiny_model):
    with pytest.raises(SetupError, match="no device cuda:99"):
        await answer(tiny_model, device="CUDA:99, cpu")


async def test_weights_that_are_wider_than_their_config_says_are_held_to_the_memory_limit(tmp_path):
    folder = save_tiny_llama(tmp_path)
    assert (await answer(folder, memory="3MB", blocks="0:6"))[0] == Blocks(0, 6)
    edit_tensors(folder, lambda tensors: {name: each.float() for name, each in tensors.items()})
    with pytest.raises(SetupError, match=r"need 3\.\d+ MB of weights"):
        await answer(folder, memory="3MB", blocks="0:6")
