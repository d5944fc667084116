"""Starts peers that stand for machines: each on its own core and address, with a link between them."""

import math
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Literal, NamedTuple

from bench.proxy import HOST, delaying_proxy, free_port
from bench.speed.contenders import even_spans
from bench.swarm import local_swarm
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.protocol.membership.contact import Address, Contact
from peerd.protocol.membership.invite import Invite, parse_invite

Layout = Literal["one", "even", "balanced", "whole"]
QUANTIZE = "int8"


class Link(NamedTuple):
    round_trip: float
    bytes_per_second: float

    def __str__(self) -> str:
        return f"{self.round_trip * 1e3:.3g} ms round trips at {self.bytes_per_second * 8 / 1e6:g} Mbit/s"


def size_of(model: str) -> tuple[int, float]:
    """Its blocks, and its output head in blocks."""
    sizes = footprint(open_checkpoint(model, progress=lambda *_: None), EngineOptions(1, quantize=QUANTIZE))
    return len(sizes.block_reads), sizes.head_bytes / sizes.block_reads[0]


def spans_of(layout: Layout, machines: int, blocks: int, head: float) -> list[str]:
    if layout in ("one", "whole"):
        return [f"0:{blocks}"] * (1 if layout == "one" else machines)
    if layout == "even" or machines == 1:
        return even_spans(blocks, machines)
    last = max(1, math.ceil((blocks + head) / machines - head))
    return [*even_spans(blocks - last, machines - 1), f"{blocks - last}:{blocks}"]


class Rig(NamedTuple):
    model: str
    link: Link
    cores: list[int]
    draft: str | None = None  # for two machines

    @contextmanager
    def swarm(self, layout: Layout) -> Iterator[str]:
        """Gives an invite that leads to the first peer past its proxy."""
        ports = []
        with ExitStack() as proxies, local_swarm(self.model) as local:
            for index, span in enumerate(spans_of(layout, 2, *size_of(self.model))):
                ports.append(port := free_port())
                host = f"127.0.0.{2 + index}"  # routing takes peers at one address for one machine
                proxy = proxies.enter_context(delaying_proxy(port, *self.link, host))
                options = ["--threads", "1", "--quantize", QUANTIZE, "--listen", f"{HOST}:{port}"]
                options += ["--draft", self.draft] if self.draft and layout != "one" and not index else []
                with on_core(self.cores[index]):
                    peer = local.launch(span, *options, "--announce", f"{host}:{proxy.port}")
                peer.wait_ready()
            yield Invite(
                parse_invite(local.invite).key, Contact(local.peers[0].id, (Address(HOST, ports[0]),))
            ).encode()


@contextmanager
def on_core(core: int) -> Iterator[None]:
    """Pins this thread, and for good the threads and processes that it starts meanwhile."""
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {core})
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
