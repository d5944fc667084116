import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from peerd.client import Cancelled, DeadlineExceeded, InvalidRequest, TooLong
from peerd.research import swarm_model
from tests.product.harness import is_idle, rig, rigged, status_at, wait_held, wait_until
from tests.research.support import assert_close, left_padded, token_ids

ENDLESS = {"eos_token_id": None, "pad_token_id": 0}


@pytest.mark.parametrize(
    "options", [{}, {"do_sample": True, "top_k": 20}, {"num_beams": 4}, {"use_cache": False}], ids=str
)
def test_generate_gives_the_local_tokens_and_leaves_nothing(model, local, tiny_pair, options):
    def generate(model):
        torch.manual_seed(0)
        return model.generate(**left_padded([9, 2, 5]), max_new_tokens=8, **ENDLESS, **options)

    assert torch.equal(generate(model), generate(local))
    assert is_idle(tiny_pair.peers[0])


def test_wrong_guesses_are_cropped_from_the_session(model, local):
    prompt = token_ids(1, 4).repeat(1, 3)
    guessed = model.generate(prompt, max_new_tokens=8, prompt_lookup_num_tokens=3)
    assert torch.equal(guessed, local.generate(prompt, max_new_tokens=8))


def test_the_chatbot_loop_of_petals_runs_in_several_threads(model, local):
    def chat(seed):
        first, second = token_ids(1, 5, seed=seed), token_ids(1, 3, seed=seed + 9)
        with model.inference_session(max_length=32) as session:
            turns = [first, None, None, second, None]
            parts = [model.generate(ids, max_new_tokens=1, session=session, **ENDLESS) for ids in turns]
        assert [part.shape[1] for part in parts] == [6, 1, 1, 4, 1]
        so_far = local.generate(first, max_new_tokens=3, **ENDLESS)
        expected = local.generate(torch.cat([so_far, second], dim=1), max_new_tokens=2, **ENDLESS)
        assert torch.equal(torch.cat(parts, dim=1), expected)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(chat, range(3)))


def test_a_session_goes_on_after_beam_search_and_after_an_error(model, local):
    batch = left_padded([6, 3])
    with model.inference_session(max_length=14):
        first = model.generate(**batch, max_new_tokens=3, num_beams=2, **ENDLESS)
        with pytest.raises(TooLong, match="grow to 15 positions, over this session's max_length of 14"):
            model.generate(max_new_tokens=9, **ENDLESS)
        more = model.generate(max_new_tokens=3, **ENDLESS)
    mask = torch.nn.functional.pad(batch["attention_mask"], (0, 3), value=1)
    assert torch.equal(more, local.generate(first, attention_mask=mask, max_new_tokens=3, **ENDLESS)[:, 9:])


def test_generate_goes_on_from_where_the_session_was_cropped(model, local):
    ids = token_ids(1, 5)
    expected = local.generate(ids, max_new_tokens=3, **ENDLESS)
    with model.inference_session(max_length=16) as session:
        model.generate(ids, max_new_tokens=3, **ENDLESS)
        for stepped, crop in [(0, -2), (0, 6), (3, -5)]:
            if stepped:
                session.step(torch.ones(1, stepped, 128))
            session.crop(crop)
            assert torch.equal(session.output_ids, expected[:, :6])
            assert torch.equal(model.generate(None, max_new_tokens=2, **ENDLESS), expected[:, 6:])
        session.reset()
        assert torch.equal(model.generate(ids, max_new_tokens=3, **ENDLESS), expected)


def test_steps_of_a_session_equal_one_pass(model, local):
    ids = token_ids(2, 6)
    expected = local(ids, output_hidden_states=True)
    with model.blocks[1:5].inference_session(max_length=6) as session:
        steps = [session.step(part) for part in expected.hidden_states[1].split([4, 1, 1], dim=1)]
    assert_close(torch.cat(steps, dim=1), expected.hidden_states[5])
    with model.inference_session() as session:
        logits = torch.cat([model(part, cache=session).logits for part in ids.split(4, dim=1)], dim=1)
    assert_close(logits, expected.logits)
    with pytest.raises(InvalidRequest, match="gradients do not flow"):
        logits.sum().backward()


def test_it_works_inside_a_running_loop_and_closing_frees_its_sessions(tiny_pair):
    async def notebook():
        model = swarm_model(tiny_pair.invite)
        model.generate(token_ids(1, 3), max_new_tokens=1, session=model.inference_session(16))
        assert not is_idle(tiny_pair.peers[0])
        model.close()
        return model

    model = asyncio.run(notebook())
    assert is_idle(tiny_pair.peers[0])
    with pytest.raises(InvalidRequest, match="closed"):
        model(token_ids(1, 3))


def _when_held(peer, action):
    """Acts while `peer` is in the middle of a step, and lets it go once the route's ending has begun."""

    def legs():
        return sum(each.legs for each in status_at(peer).peers)

    wait_held(peer)
    before = legs()
    action()
    wait_until(lambda: legs() < before)
    rig(peer, hold=None)


def test_ctrl_c_ends_the_calls_before_it_is_raised(model, tiny_pair, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    head, main = tiny_pair.peers[0], threading.get_ident()
    with rigged(head, hold=6), ThreadPoolExecutor(1) as pool:
        pool.submit(_when_held, head, lambda: signal.pthread_kill(main, signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            model(token_ids(1, 6))
        assert not any(each.legs for each in status_at(head).peers)
    assert model(token_ids(1, 6)).logits.isfinite().all()


def test_closing_cancels_the_call_of_another_thread(tiny_pair):
    head, model = tiny_pair.peers[0], swarm_model(tiny_pair.invite)
    with rigged(head, hold=6), ThreadPoolExecutor(2) as pool:
        call = pool.submit(model, token_ids(1, 6))
        _when_held(head, lambda: pool.submit(model.close))
        assert isinstance(call.exception(), Cancelled)


def test_a_timeout_is_one_typed_error_for_a_whole_batch(tiny_pair):
    with swarm_model(tiny_pair.invite, timeout=1e-6) as model, pytest.raises(DeadlineExceeded):
        model(token_ids(4, 200))
