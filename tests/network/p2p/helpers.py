"""Transports, proxies and child processes on loopback."""

import contextlib
import subprocess
import sys

import pytest
import trio

from peerd.network.identity import new_secret, peer_id
from peerd.network.p2p import open_transport
from peerd.protocol.membership.contact import Address, Contact

KEY = bytes(range(32))
ANY_PORT = Address("127.0.0.1", 0)
many_loopback_addresses = pytest.mark.skipif(sys.platform != "linux", reason="needs 127.0.0.2 and up")

_ECHO_PEER = """
import sys, trio
from peerd.network.p2p import open_transport
from peerd.protocol.membership.contact import Address

async def main():
    secret, key = map(bytes.fromhex, sys.argv[1:])
    async with open_transport(secret, key, listen=Address("127.0.0.1", 0)) as transport:
        print(transport.port, flush=True)
        pipe = await transport.accept()
        while True:
            await pipe.send(await pipe.receive())

trio.run(main)
"""


def server(*, secret=None, key=KEY, listen=ANY_PORT, announce=None, follow=None):
    return open_transport(secret or new_secret(), key, listen=listen, announce=announce, follow=follow)


def client(*, key=KEY):
    return open_transport(new_secret(), key)


def contact(transport):
    return Contact(transport.peer, transport.addresses)


def at(port, peer=None):
    return Contact(peer or peer_id(new_secret()), (Address("127.0.0.1", port),))


async def connect(dialling, listening):
    return await dialling.dial(contact(listening)), await listening.accept()


async def receive(pipe, size):
    data = bytearray()
    while len(data) < size:
        data += await pipe.receive()
    return bytes(data)


async def assert_works(one, other):
    for sender, receiver in ((one, other), (other, one)):
        await sender.send(b"hello")
        assert await receive(receiver, 5) == b"hello"


async def read_to_end(stream):
    data = b""
    with contextlib.suppress(trio.BrokenResourceError):
        async for chunk in stream:
            data += chunk
    return data


async def until(condition):
    with trio.fail_after(10):
        while not condition():  # noqa: ASYNC110
            await trio.sleep(0.01)


@contextlib.asynccontextmanager
async def tcp_server(handler):
    async with trio.open_nursery() as nursery:
        listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
        await nursery.start(trio.serve_listeners, handler, listeners)
        yield listeners[0].socket.getsockname()[1]
        nursery.cancel_scope.cancel()


def proxy(port, *, delay, chunk_bytes=65536):
    async def forward(source, sink):
        with contextlib.suppress(trio.BrokenResourceError):
            while data := await source.receive_some(chunk_bytes):
                await trio.sleep(delay)
                await sink.send_all(data)
            await sink.send_eof()

    async def handle(near):
        async with await trio.open_tcp_stream("127.0.0.1", port) as far, trio.open_nursery() as nursery:
            nursery.start_soon(forward, near, far)
            nursery.start_soon(forward, far, near)

    return tcp_server(handle)


@contextlib.asynccontextmanager
async def echo_process():
    """A peer in a process of its own, which echoes its first pipe."""
    secret = new_secret()
    command = [sys.executable, "-c", _ECHO_PEER, secret.hex(), KEY.hex()]
    process = await trio.lowlevel.open_process(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        yield process, at(int(await process.stdout.receive_some()), peer_id(secret))
    finally:
        process.kill()
        with trio.CancelScope(shield=True):
            await process.wait()
            await process.stdout.aclose()
