"""A real engine as the draft."""

from peerd.actors.session.draft import Draft, Drafter
from peerd.daemon.compute import new_compilers, open_compute_thread
from peerd.engine.chat.model_text import load_text
from peerd.protocol.model import Sampling
from tests.engine.driving import checkpoint_of, load


async def test_a_draft_guesses_within_the_grammar(tiny_model):
    sampling = Sampling(answer_start=2, grammar="start: /[xy]{50}/")
    with open_compute_thread() as compute:
        draft = Draft(load(tiny_model, 0, 6), compute, new_compilers(), cache_bytes=2**24)
        guesses = await Drafter(draft, 64, sampling).run([10, 11], 4)
    assert {"x", "y"} >= set(load_text(checkpoint_of(tiny_model)).decode(guesses)) != set()
