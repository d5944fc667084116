from contextlib import ExitStack, contextmanager

import torch
from anyio.from_thread import start_blocking_portal

from peerd.daemon import run_peer


@contextmanager
def peers_here(model, *spans, join=(), **options):
    """Peers in this process, which has torch loaded already. Gives the invite."""
    with ExitStack() as stack:
        portal = stack.enter_context(start_blocking_portal("trio"))
        invites = list(join)
        for blocks in spans:
            peer = run_peer(
                model, blocks=blocks, join=invites[:1], listen="127.0.0.1:0", threads=1, **options
            )
            invites.append(stack.enter_context(portal.wrap_async_context_manager(peer)).invite)
        yield invites[-1]


def token_ids(*shape, seed=0):
    return torch.randint(2, 300, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(lengths):
    mask = (torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]).long()
    return {"input_ids": token_ids(*mask.shape) * mask, "attention_mask": mask}


def assert_close(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= 1e-4 * expected.abs().max()


def assert_same_pass(model, local, ids, mask):
    """Logits, hidden states, the loss and its gradients, with and without the states of each block."""

    def run(model, **options):
        embeddings = model.get_input_embeddings()
        labels = ids.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
        output = model(input_ids=ids, attention_mask=mask, labels=labels, **options)
        states = output.hidden_states or ()
        loss = output.loss + sum(state[mask == 1].sin().mean() for state in states[1:3])
        gradients = torch.autograd.grad(loss, [embeddings.weight, *states[:3]])
        return [loss, gradients[0], *(each[mask == 1] for each in (output.logits, *states, *gradients[1:]))]

    for options in ({}, {"output_hidden_states": True}):
        for actual, expected in zip(run(model, **options), run(local, **options), strict=True):
            assert_close(actual, expected)
