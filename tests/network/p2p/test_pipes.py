import os
import signal

import pytest
import trio
import trio.testing

from peerd.network.p2p.muxer import WINDOW_BYTES
from peerd.network.transport import PipeBroken
from tests.network.p2p.helpers import (
    assert_works,
    at,
    client,
    connect,
    echo_process,
    proxy,
    receive,
    server,
)

pytestmark = pytest.mark.usefixtures("either_pipe")
UNBUFFERABLE = 8 * WINDOW_BYTES  # more than yamux's window, and than two sockets hold


@pytest.fixture
async def pipes():
    async with server() as listening, client() as dialling:
        yield await connect(dialling, listening)


async def test_each_end_knows_the_other():
    async with server() as listening, client() as dialling:
        near, far = await connect(dialling, listening)
        assert (near.remote, far.remote) == (listening.peer, dialling.peer)


async def test_large_messages_cross_in_both_directions_at_once(pipes):
    data = os.urandom(4 * WINDOW_BYTES + 1)

    async def check(pipe):
        assert await receive(pipe, len(data)) == data

    async with trio.open_nursery() as nursery:
        for pipe in pipes:
            nursery.start_soon(pipe.send, data)
            nursery.start_soon(check, pipe)


async def test_a_stalled_reader_holds_the_sender_for_any_length_of_time(mock_clock):
    mock_clock.rate = 1
    data = os.urandom(UNBUFFERABLE)
    async with server() as listening, client() as dialling, trio.open_nursery() as nursery:
        near, far = await connect(dialling, listening)
        nursery.start_soon(near.send, data)
        await trio.testing.wait_all_tasks_blocked(0.1)
        mock_clock.jump(3600)
        await trio.testing.wait_all_tasks_blocked(0.1)
        assert nursery.child_tasks
        assert await receive(far, len(data)) == data


async def test_bytes_sent_before_closing_can_be_read_after_the_connection_is_gone(pipes):
    near, far = pipes
    await near.send(b"last words")
    near.close()
    await trio.testing.wait_all_tasks_blocked(0.1)
    assert await far.receive() == b"last words"
    with pytest.raises(PipeBroken, match="other side"):
        await far.receive()
    with pytest.raises(PipeBroken, match="other side"):
        await far.send(b"anyone?")


async def test_bytes_still_on_a_slow_link_survive_the_sender_leaving():
    data = os.urandom(1024 * 1024)

    async def chatter_and_check(pipe):
        received = b""
        while len(received) < len(data):
            received += await pipe.receive()
            if len(received) < len(data) // 2:
                await pipe.send(b"heartbeat")
        assert received == data

    async with (
        server() as listening,
        proxy(listening.port, delay=0.02) as port,
        trio.open_nursery() as nursery,
        client() as dialling,
    ):
        near = await dialling.dial(at(port, listening.peer))
        nursery.start_soon(chatter_and_check, await listening.accept())
        await near.send(data)


async def test_closing_wakes_a_blocked_reader_and_a_blocked_sender(pipes):
    near, _ = pipes

    async def breaks(call, *arguments):
        with pytest.raises(PipeBroken, match="this side"):
            await call(*arguments)

    with trio.fail_after(10):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(breaks, near.receive)
            nursery.start_soon(breaks, near.send, bytes(UNBUFFERABLE))
            await trio.testing.wait_all_tasks_blocked(0.05)
            near.close()
            near.close()


async def test_a_cancelled_send_leaves_other_pipes_to_that_peer_alone():
    async with server() as listening, client() as dialling:
        near, _ = await connect(dialling, listening)
        others = await connect(dialling, listening)
        with trio.move_on_after(0.01) as scope:
            await near.send(bytes(UNBUFFERABLE))
        assert scope.cancelled_caught
        near.close()
        await assert_works(*others)


async def test_a_killed_peer_breaks_the_pipe_and_its_port_is_free_at_once():
    async with echo_process() as (process, remote), client() as dialling:
        pipe = await dialling.dial(remote)
        await pipe.send(b"x")
        assert await pipe.receive() == b"x"
        process.kill()
        with pytest.raises(PipeBroken):
            await pipe.receive()
        await process.wait()
        async with server(listen=remote.addresses[0]) as successor:
            await assert_works(*await connect(dialling, successor))


async def test_a_frozen_peer_delays_neither_cancelling_nor_leaving():
    async with echo_process() as (process, remote):
        # Shorter than the wait of a plain `close`, so it fails if leaving does not hurry.
        with trio.fail_after(60) as patience:
            async with client() as dialling:
                pipe = await dialling.dial(remote)
                process.send_signal(signal.SIGSTOP)
                with trio.move_on_after(0.2) as scope:
                    await pipe.send(bytes(UNBUFFERABLE))
                assert scope.cancelled_caught
                patience.relative_deadline = 2.5
            await trio.lowlevel.checkpoint()
