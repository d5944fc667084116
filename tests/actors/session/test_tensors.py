"""Hidden states and gradients through failures, on a model of small whole numbers."""

import itertools
import struct
from concurrent.futures import Future

import msgspec
import pytest
import trio

from peerd.client.remote_blocks import RemoteBlocks
from peerd.protocol.engine import Outcome
from peerd.protocol.errors import DeadlineExceeded, InvalidRequest, TooLong
from peerd.protocol.model import Blocks, CacheShape, Tensor
from tests.simulation.fake_model import BLOCKS, FakeEngine
from tests.simulation.swarm import simulated

WHOLE = Blocks(0, BLOCKS)
PRIME = 65521


def tensor(values):
    return Tensor("float32", (len(values), 1), struct.pack(f"{len(values)}f", *values))


def values_of(tensor):
    return [int(value) for value in struct.unpack(f"{tensor.shape[0]}f", tensor.data)]


def through(values, start, end):
    for block in range(start, end):
        values = [(a * a + b + block) % PRIME for a, b in zip(values, [0, *values], strict=False)]
    return values


def back(values, gradient, start, end):
    for block in reversed(range(start, end)):
        rows = zip(through(values, start, block), gradient, [*gradient[1:], 0], strict=True)
        gradient = [(2 * value * own + later) % PRIME for value, own, later in rows]
    return gradient


class Numbers(FakeEngine):
    def __init__(self, blocks):
        super().__init__(blocks)
        self.info = msgspec.structs.replace(self.info, backward=CacheShape(5, 8))

    def _run_one(self, work):
        if work.tokens[0] >= 0:
            return super()._run_one(work)
        cache, count = work.cache, len(work.tokens) - work.position
        if count:
            self.truncate(cache, work.position)
            cache.rows += values_of(work.hidden)[work.position - work.hidden_position :][:count]
            self.computed += count * cache.blocks.count
        outputs = through(cache.rows[: len(work.tokens)], cache.blocks.start, cache.blocks.end)
        return Outcome(tensor(outputs[-work.outputs :]) if work.outputs else None)

    def ample_backward_bytes(self, blocks, tokens):
        return 10**6

    def backward(self, blocks, lengths, hidden, gradient, budget):
        for _ in range(blocks.count):
            self.computed += sum(lengths)
            yield
        values, gradients, result = values_of(hidden), values_of(gradient), []
        for length in lengths:
            rows = slice(len(result), len(result) + length)
            result += back(values[rows], gradients[rows], blocks.start, blocks.end)
        return tensor(result)


class SameLoop:
    def __init__(self, nursery):
        self._nursery = nursery

    async def call(self, function):
        return await function()

    def spawn(self, function):
        future = Future()

        async def run():
            future.set_result(await function())

        self._nursery.start_soon(run)
        return future, None


async def remote_blocks(swarm, *spans, **options):
    await swarm.add_peers(*spans, kind=Numbers, **options)
    return RemoteBlocks(SameLoop(swarm.nursery), (await swarm.add_client()).entries)


def after(swarm, seconds, act):
    async def later():
        await trio.sleep(seconds)
        act()

    swarm.nursery.start_soon(later)


async def assert_nothing_kept(swarm):
    await swarm.assert_clean(after=1)
    assert not any(peer.span.ledger.cached_bytes for peer in swarm.peers if peer.alive and peer.span)


INPUTS = list(range(1, 301))


@pytest.mark.parametrize(("taps", "tapped"), [("last", [5]), ("legs", [3, 5]), ("blocks", [2, 3, 4, 5])])
@simulated
async def test_any_range_of_blocks_gives_its_states_and_keeps_none(swarm, taps, tapped):
    remote = await remote_blocks(swarm, (0, 3), (3, 6))
    states = await remote.forward(Blocks(1, 5), tensor(INPUTS), taps=taps)
    assert {block: values_of(each) for block, each in states.items()} == {
        block: through(INPUTS, 1, block) for block in tapped
    }
    await assert_nothing_kept(swarm)


@pytest.mark.parametrize("seconds", [0.2, 1.2, 2.0, 3.3, 3.9])
@pytest.mark.parametrize("victim", [0, 1, 2])
@simulated
async def test_gradients_are_the_same_through_the_loss_of_any_peer_at_any_time(swarm, victim, seconds):
    remote = await remote_blocks(swarm, None, (0, 3), (3, 6), (0, 1), (1, 4), (4, 6))
    after(swarm, seconds, swarm.peers[victim].kill)
    sequences = [INPUTS, INPUTS[7:90]]
    states = [
        {0: tensor(each)} | await remote.forward(WHOLE, tensor(each), taps="legs") for each in sequences
    ]
    assert [values_of(each[BLOCKS]) for each in states] == [through(each, 0, BLOCKS) for each in sequences]
    result = await remote.backward(WHOLE, states, tensor([*sequences[0], *sequences[1]]))
    assert values_of(result) == [value for each in sequences for value in back(each, each, 0, BLOCKS)]
    assert not swarm.peers[victim].alive
    await assert_nothing_kept(swarm)


@simulated
async def test_a_backward_pass_lets_a_stream_run_between_its_slices(swarm):
    remote = await remote_blocks(swarm, (0, 6))
    request = swarm.clients[0].generate([2, 3], max_new_tokens=100)
    await request.until(tokens=2)
    await remote.backward(WHOLE, [{0: tensor(INPUTS)}], tensor(INPUTS))
    await request.assert_reference()
    assert 0.3 <= request.longest_pause < 0.4


@pytest.mark.parametrize(
    ("blocks", "hidden", "timeout", "error", "words"),
    [
        (Blocks(2, 7), tensor([1]), None, InvalidRequest, "0:6"),
        (WHOLE, Tensor("float32", (1, 2), bytes(8)), None, InvalidRequest, r"\(1, 2\), not \(1, 1\)"),
        (WHOLE, Tensor("int64", (1, 1), bytes(8)), None, InvalidRequest, "int64"),
        (WHOLE, tensor(INPUTS * 4), None, TooLong, "1000 tokens"),
        (WHOLE, tensor(INPUTS), 0.5, DeadlineExceeded, "timeout"),
    ],
)
@simulated
async def test_a_bad_call_gets_a_typed_error(swarm, blocks, hidden, timeout, error, words):
    remote = await remote_blocks(swarm, (0, 6))
    with pytest.raises(error, match=words):
        await remote.forward(blocks, hidden, timeout=timeout)
    await assert_nothing_kept(swarm)


@simulated
async def test_a_cancelled_backward_pass_ends_within_a_slice(swarm):
    remote = await remote_blocks(swarm, (0, 6))
    with trio.move_on_after(0.4):
        await remote.backward(WHOLE, [{0: tensor(INPUTS)}], tensor(INPUTS))
    await swarm.assert_clean()
    assert swarm.peers[0].engine.computed == 2 * len(INPUTS)


@simulated
async def test_cached_sequences_compute_each_row_once_swap_histories_and_outlive_a_peer(swarm):
    remote = await remote_blocks(swarm, None, (0, 3), (3, 6))
    async with remote.sequences(2) as (first, second):
        await first.extend(WHOLE, tensor(INPUTS[:50]))
        second.history = first.history
        assert (
            values_of((await second.extend(WHOLE, tensor([9])))[6]) == through([*INPUTS[:50], 9], 0, 6)[-1:]
        )
        first.crop(40)
        await first.extend(WHOLE, tensor([8]))
        assert swarm.peers[1].engine.computed == 3 * 52
        await swarm.add_peer((3, 6), kind=Numbers)
        swarm.peers[2].kill()
        outputs = await first.extend(WHOLE, tensor([7]))
        assert values_of(outputs[6]) == through([*INPUTS[:40], 8, 7], 0, 6)[-1:]
        assert swarm.peers[1].engine.computed == 3 * 53
    await assert_nothing_kept(swarm)


class Broken(Numbers):
    def _run_one(self, work):
        self.computed += 1
        raise RuntimeError("broken")


class Forgetful(Numbers):
    def _run_one(self, work):
        super()._run_one(work)
        return Outcome(tensor([0]))


@pytest.mark.parametrize("kind", [Broken, Forgetful])
@simulated
async def test_a_faulty_holder_is_routed_round_and_then_avoided(swarm, kind):
    faulty = await swarm.add_peer((0, 6), kind=kind)
    remote = await remote_blocks(swarm, (0, 6))
    assert values_of((await remote.forward(Blocks(1, 5), tensor([1, 2])))[5]) == through([1, 2], 1, 5)
    assert faulty.engine.computed and faulty.name in faulty.sessions.entry._avoid_until


@simulated
async def test_equal_rows_that_enter_at_different_blocks_share_no_cache(swarm):
    remote = await remote_blocks(swarm, (0, 3), (3, 6))
    async with remote.sequences(2) as (first, second):
        await first.extend(WHOLE, tensor([1, 2]))
        assert values_of((await second.extend(Blocks(1, 6), tensor([1, 2])))[6]) == through([1, 2], 1, 6)


@simulated
async def test_two_batches_that_fit_only_alone_do_not_wait_for_each_other(swarm):
    remote = await remote_blocks(swarm, (0, 6))
    async with remote.sequences(4, 200) as first, remote.sequences(4, 200) as second:
        with trio.fail_after(5):
            async with trio.open_nursery() as nursery:
                for sequence in itertools.chain(*zip(first, second, strict=True)):
                    nursery.start_soon(sequence.extend, WHOLE, tensor([1, 2]))
                    await trio.sleep(0.001)
        assert values_of((await first[0].extend(WHOLE, tensor([3])))[6]) == through([1, 2, 3], 0, 6)[-1:]


@simulated
async def test_a_sequence_that_outgrows_the_cache_is_too_long(swarm):
    remote = await remote_blocks(swarm, (0, 6), tokens=400)
    async with remote.sequences(1) as [sequence]:
        await sequence.extend(WHOLE, tensor(INPUTS))
        with pytest.raises(TooLong, match="400"):
            await sequence.extend(WHOLE, tensor(INPUTS))


@simulated
async def test_a_sequence_with_a_leg_for_each_block_keeps_its_caches_among_replicas(swarm):
    remote = await remote_blocks(swarm, None, (0, 6), (0, 6))
    async with remote.sequences(1, 200) as [sequence]:
        for rows in (INPUTS[:100], *([number] for number in range(10))):
            await sequence.extend(WHOLE, tensor(rows), taps="blocks")
    assert sum(peer.engine.computed for peer in swarm.peers[1:]) == 110 * BLOCKS


@simulated
async def test_waiting_backward_passes_hold_only_what_they_must(swarm):
    remote = await remote_blocks(swarm, (0, 6), seconds=0.01)
    ledger, rows = swarm.peers[0].span.ledger, tensor(INPUTS[:100])
    async with trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(remote.backward, WHOLE, [{0: rows}], rows)
        await trio.sleep(2)
        assert ledger.budget / 2 < ledger.reserved_bytes < 0.7 * ledger.budget
