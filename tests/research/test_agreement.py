"""The swarm's model against the same model in local transformers."""

import pytest
import torch

from peerd.client import InvalidRequest
from peerd.research import swarm_model
from tests.engine.torch.checkpoints import whole_model
from tests.models import CHAT_MODEL
from tests.research.support import assert_close, assert_same_pass, left_padded, peers_here, token_ids

BEAMS = {"max_new_tokens": 4, "num_beams": 3, "num_return_sequences": 2, "pad_token_id": 0}


def test_a_padded_batch_has_the_local_logits_hidden_states_and_gradients(family):
    ids, mask = left_padded([11, 4, 9]).values()
    mask[2] = mask[2].flip(0)
    assert_same_pass(*family, ids, mask)


def test_padding_between_tokens_is_refused_unless_it_changes_nothing(family):
    model, local = family
    ids, mask = token_ids(2, 8), torch.tensor([[1] * 8, [1, 1, 0, 0, 0, 1, 1, 1]])

    def logits(model, columns):
        part = mask[:, :columns]
        return model(ids[:, :columns], attention_mask=part, position_ids=part.cumsum(1) - 1).logits[part == 1]

    with pytest.raises(InvalidRequest, match="padding between the tokens of sequence 1"):
        model(ids, attention_mask=mask)
    # Gemma's window is 6 columns, and Bloom takes no positions.
    for columns in (6, 8):
        if columns <= {"gpt2": 8, "gemma2": 6, "bloom": 0}[model.config.model_type]:
            assert_close(logits(model, columns), logits(local, columns))
        else:
            with pytest.raises(InvalidRequest, match="padding between"):
                logits(model, columns)


def test_a_session_refuses_to_go_on_after_padding_unless_positions_skip_it(model, local):
    ids, mask = token_ids(1, 6), torch.tensor([[1, 1, 0, 0, 1, 1]])
    with model.inference_session():
        model(ids[:, :4], attention_mask=mask[:, :4])
        with pytest.raises(InvalidRequest, match=r"padding between.*position_ids"):
            model(ids[:, 4:], attention_mask=mask)
        logits = model(ids[:, 4:], attention_mask=mask, position_ids=torch.tensor([[2, 3]])).logits
    assert_close(logits, local(ids, attention_mask=mask, position_ids=mask.cumsum(1) - 1).logits[:, 4:])
    options = {"attention_mask": mask, **BEAMS}
    assert torch.equal(model.generate(ids, **options), local.generate(ids, **options))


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
