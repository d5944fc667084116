import warnings

import pytest
import torch
from transformers import DynamicCache

from peerd.client import InvalidRequest, TooLong
from peerd.client.remote_blocks import CachedSequence
from peerd.research import swarm_model
from tests.models import save_tiny_llama
from tests.research.support import assert_close, left_padded, peers_here, token_ids

IDS = token_ids(2, 4)
HIDDEN = torch.ones(2, 4, 128)
SPOILT = HIDDEN.index_put((torch.tensor(1), torch.tensor(2)), torch.tensor(torch.nan))

MISTAKES = {
    r"input_ids has the shape \(4,\)": lambda model: model(IDS[0]),
    r"input_ids has the shape \(2, 0\)": lambda model: model(IDS[:, :0]),
    "input_ids has the dtype torch.float32": lambda model: model(IDS.float()),
    "holds 320, outside the vocabulary": lambda model: model(torch.tensor([[320]])),
    "either input_ids or inputs_embeds": lambda model: model(),
    r"\(2, 4, 5\), not \(batch, positions, 128\)": lambda model: model(inputs_embeds=HIDDEN[..., :5]),
    "inputs_embeds has the dtype torch.float16": lambda model: model(inputs_embeds=HIDDEN.half()),
    "not finite, first in sequence 1 at position 2": lambda model: model(inputs_embeds=SPOILT),
    "gradient of the output of blocks 0:6": lambda model: (model(IDS).logits.sum() * torch.inf).backward(),
    "labels has the shape": lambda model: model(IDS, labels=IDS[:1]),
    "labels holds 320, outside": lambda model: model(IDS, labels=torch.full_like(IDS, 320)),
    "labels holds -1, outside": lambda model: model(IDS, labels=torch.full_like(IDS, -1)),
    r"input_ids has the shape \(3,\)": lambda model: model.generate(IDS[0, :3]),
    "would save a model without them": lambda model: model.save_pretrained(None),
    "attention_mask has the shape": lambda model: model(IDS, attention_mask=torch.ones(2, 1, 4, 4)),
    "only 0 for padding and 1": lambda model: model(IDS, attention_mask=IDS),
    "position_ids must count": lambda model: model(IDS, position_ids=torch.tensor([[0, 1, 0, 1]])),
    "output_attentions needs": lambda model: model(IDS, output_attentions=True),
    "the only cache": lambda model: model(IDS, cache=DynamicCache()),
    "outside a session, of which the peers kept nothing": lambda model: model(IDS, cache=model(IDS).cache),
    "hidden_states has the dtype torch.float64": lambda model: model.blocks[2:4](HIDDEN.double()),
    "hidden_states has the shape": lambda model: model.blocks[2](HIDDEN[0]),
    "has no step": lambda model: model.blocks[::2],
    "no hook reaches": lambda model: model.model.layers[2].mlp.register_forward_hook(print),
    r"call model.blocks\[2\]": lambda model: model.model.layers[2](HIDDEN),
    "max_length": lambda model: model.inference_session(max_length=0),
    "nothing to go on from": lambda model: model.generate(session=model.inference_session(8)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named(model, message):
    with pytest.raises(InvalidRequest, match=message):
        MISTAKES[message](model)


def test_a_block_out_of_range_is_an_index_error_with_the_range(model):
    with pytest.raises(IndexError, match="index 6 is outside the 6 blocks 0:6"):
        model.blocks[6]


def test_the_weights_of_blocks_have_shapes_but_no_values(model, local):
    weight, real = (each.model.layers[3].mlp.down_proj.weight for each in (model, local))
    assert weight.is_meta
    assert weight.shape == real.shape


@pytest.mark.parametrize(("rows", "beams"), [(3000, 1), (1000, 3)])
def test_a_huge_cached_batch_is_refused_before_it_is_embedded(model, rows, beams):
    hook = model.get_input_embeddings().register_forward_hook(lambda *_: pytest.fail("it was embedded"))
    with hook, pytest.raises(TooLong, match=r"3000 sequences.* over the 256"):
        model.generate(token_ids(rows, 2), max_new_tokens=1, num_beams=beams)


def test_a_label_predicted_from_padding_is_warned_of_once(model):
    ids, mask = left_padded([4, 2]).values()

    def warnings_for(counted):
        with warnings.catch_warnings(record=True, action="always") as caught:
            model(ids, attention_mask=mask, labels=ids.masked_fill(counted == 0, -100))
        return sum("Pad on the right" in str(each.message) for each in caught)

    assert [warnings_for(counted) for counted in (mask * mask.roll(1, 1), mask, mask)] == [0, 1, 0]


def test_another_model_is_refused(tiny_pair, tmp_path):
    with pytest.raises(InvalidRequest, match="is not the model that the swarm runs"):
        swarm_model(tiny_pair.invite, model=save_tiny_llama(tmp_path, seed=1))


def test_a_copy_needs_only_the_shards_of_the_ends(tmp_path):
    whole, copy = (save_tiny_llama(tmp_path / name, sharded=True, tied=False) for name in ("whole", "copy"))
    for shard in copy.glob("block-*"):
        shard.unlink()
    with peers_here(whole, "0:6") as invite, swarm_model(invite, model=copy) as model:
        assert model(IDS).logits.shape == (2, 4, 320)


def test_small_caches_refuse_only_what_can_never_fit(tiny_model, local, monkeypatch):
    def gradient(model):
        loss = model(ids, labels=ids).loss
        return torch.autograd.grad(loss, model.get_input_embeddings().weight)[0]

    def noting(sequence, *arguments, **options):
        opened.append(sequence)
        return extend(sequence, *arguments, **options)

    ids, opened, extend = token_ids(16, 16), [], CachedSequence.extend
    monkeypatch.setattr(CachedSequence, "extend", noting)
    with peers_here(tiny_model, "0:6", attn_cache_size="2MB") as invite, swarm_model(invite) as model:
        with pytest.raises(TooLong, match=r"a batch of 16 sequences of 116 tokens is over the \d that"):
            model.generate(ids, max_new_tokens=100)
        assert len(opened) == 1
        with pytest.raises(TooLong, match="1000"):
            model(token_ids(1, 1000))
        assert_close(gradient(model), gradient(local))
