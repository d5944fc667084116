"""The swarm's model with an adapter, against peft."""

import pytest
import torch

from peerd.client import InvalidRequest
from peerd.research import swarm_model
from tests.adapters import save_adapter
from tests.research.support import assert_close, left_padded, peers_here, token_ids


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    """The invite, and peft's model. The entry holds every block, but not the adapter."""
    folder = tmp_path_factory.mktemp("poet")
    reference = save_adapter(folder, tiny_model, target_modules="all-linear")
    with (
        peers_here(tiny_model, "0:3", "3:6", adapter={"poet": str(folder)}) as holder,
        peers_here(tiny_model, "0:6", join=[holder]) as invite,
    ):
        yield invite, reference


def test_hidden_states_and_beams_are_pefts_beside_the_plain_model(served, local):
    invite, reference = served
    ids, batch = token_ids(2, 7), left_padded([8, 3]) | {"max_new_tokens": 4, "num_beams": 2}
    with swarm_model(invite, adapter="poet") as model, swarm_model(invite) as plain:
        actual, expected = (each(ids, output_hidden_states=True) for each in (model, reference))
        assert_close(torch.stack(actual.hidden_states), torch.stack(expected.hidden_states))
        assert_close(actual.logits, expected.logits)
        assert_close(plain(ids).logits, local(ids).logits)
        beams = model.generate(**batch, pad_token_id=0)
    assert torch.equal(beams, reference.generate(**batch, pad_token_id=0))
    assert not torch.equal(beams, local.generate(**batch, pad_token_id=0))


def test_a_gradient_through_an_adapter_is_refused(served):
    with swarm_model(served[0], adapter="poet") as model:
        logits = model(token_ids(1, 3)).logits
        with pytest.raises(InvalidRequest, match="gradients do not flow through an adapter"):
            logits.sum().backward()


@pytest.mark.parametrize(("name", "message"), [("sql", "this swarm serves poet"), (7, "adapter must be")])
def test_an_unknown_adapter_is_refused_at_once(served, name, message):
    with pytest.raises(InvalidRequest, match=message):
        swarm_model(served[0], adapter=name)
