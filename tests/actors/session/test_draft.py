"""The draft alone, without a session."""

from peerd.actors.session.draft import Draft, Drafter
from peerd.daemon.compute import new_compilers, open_compute_thread
from peerd.engine.chat.model_text import load_text
from peerd.protocol.model import Sampling
from tests.engine.driving import checkpoint_of, load
from tests.simulation.fake_model import BLOCKS, REPLAY_ROWS, FakeDraft


async def test_a_draft_guesses_within_the_grammar(tiny_model):
    sampling = Sampling(answer_start=2, grammar="start: /[xy]{50}/")
    with open_compute_thread() as compute:
        draft = Draft(load(tiny_model, 0, 6), compute, new_compilers(), cache_bytes=2**24)
        guesses = await Drafter(draft, 64, sampling).run([10, 11], 4)
    assert {"x", "y"} >= set(load_text(checkpoint_of(tiny_model)).decode(guesses)) != set()


async def test_a_draft_goes_on_from_guesses_and_takes_back_the_wrong_ones():
    tokens = [2, 3, 4]
    with open_compute_thread() as compute:

        def new_drafter():
            return Drafter(
                Draft(FakeDraft(1000), compute, new_compilers(), cache_bytes=2**24), 64, Sampling()
            )

        drafter = new_drafter()
        assert await drafter.run(tokens, 8, [5, 6, 7]) == await new_drafter().run([*tokens, 5, 6, 7], 8)
        tokens += [5, 9, 7]
        assert await drafter.run(tokens, 8) == await new_drafter().run(tokens, 8)


async def test_a_draft_far_from_its_snapshot_catches_up_a_little_at_a_time():
    async def run(engine, tokens, drafter=None):
        drafter, before = drafter or Drafter(drafts[engine], 200, Sampling()), engine.computed
        return await drafter.run(tokens, 3), (engine.computed - before) // BLOCKS

    lagging, plain, tokens = FakeDraft(1000, snapshots=100), FakeDraft(1000), [2] * 90 + [3]
    with open_compute_thread() as compute:
        drafts = {each: Draft(each, compute, new_compilers(), cache_bytes=2**24) for each in (lagging, plain)}
        await run(lagging, [2] * 95)
        drafter = Drafter(drafts[lagging], 200, Sampling())
        runs = [await run(lagging, tokens, drafter) for _ in range(90 // (2 * REPLAY_ROWS) + 1)]
        assert runs[:-1] == [([], 2 * REPLAY_ROWS)] * (len(runs) - 1)
        assert runs[-1][0] == (await run(plain, tokens))[0] != []
