"""The swarm's model against the same model in local transformers."""

import torch

from peerd.research import swarm_model
from tests.engine.family.checkpoints import whole_model
from tests.models import CHAT_MODEL
from tests.research.support import assert_close, assert_same_pass, left_padded, peers_here, token_ids

BEAMS = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2, "pad_token_id": 0}


def test_a_padded_batch_has_the_local_logits_hidden_states_and_gradients(family):
    ids, mask = left_padded([11, 4, 9]).values()
    mask[2] = mask[2].flip(0)
    assert_same_pass(*family, ids, mask)


def test_beam_search_gives_the_local_sequences(family):
    model, local = family
    batch = left_padded([8, 3])
    assert torch.equal(model.generate(**batch, **BEAMS), local.generate(**batch, **BEAMS))


def test_smollm2_agrees_with_local_transformers():
    local = whole_model(CHAT_MODEL)
    with peers_here(CHAT_MODEL, "0:13", "13:30") as invite, swarm_model(invite) as model:
        batch = model.tokenizer(
            ["The capital of France is", "Hello there"], padding=True, return_tensors="pt"
        )
        assert_same_pass(model, local, batch.input_ids, batch.attention_mask)
        prompt = batch.input_ids[:1]
        assert torch.equal(model.generate(prompt, **BEAMS), local.generate(prompt, **BEAMS))


def test_it_is_the_familys_model_with_only_its_ends(model, local):
    assert isinstance(model, type(local))
    assert set(model.state_dict()) == {name for name in local.state_dict() if ".layers." not in name}
    assert model.lm_head.weight is model.get_input_embeddings().weight


def test_gradients_of_a_batch_of_several_micro_batches_agree(model, local):
    mask = left_padded([150, 300, 20, 90, 140, 1])["attention_mask"].flip(1)
    embeddings = torch.randn(6, 300, 128, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def gradient(model):
        logits = model(inputs_embeds=embeddings, attention_mask=mask).logits
        return torch.autograd.grad(logits[mask == 1].logsumexp(-1).sum(), embeddings)[0]

    assert_close(gradient(model), gradient(local))


def test_activations_can_be_changed_between_ranges_of_blocks(model, local):
    ids, steering = token_ids(2, 7), torch.full((128,), 0.5, requires_grad=True)
    hidden = model.blocks[1](model.blocks[:1](model.get_input_embeddings()(ids))) + steering
    logits = model.lm_head(model.model.norm(model.blocks[2:][:4](hidden)))
    with local.model.layers[1].register_forward_hook(lambda _, __, output: output + steering):
        expected = local(ids).logits
    assert_close(logits, expected)
    assert_close(*(torch.autograd.grad(each.square().sum(), steering)[0] for each in (logits, expected)))
