"""Every family, from the GGUF file that llama.cpp's converter makes of it, against transformers."""

import copy
import zlib
from itertools import product

import numpy as np
import pytest
import torch

from peerd.engine import native
from peerd.engine.backend import Factors
from peerd.engine.files.gguf.weights import tensors_of_span
from peerd.engine.native import extension
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.layout import Layout
from peerd.engine.runner import Runner
from peerd.engine.torch import SplitModel
from peerd.engine.torch.ends import load_ends
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.differentiating import autograd, backward, error, noise
from tests.engine.files.gguf.converted import FAMILIES, converted
from tests.engine.native.families.test_rows import IDS, LENGTHS, in_chunks, their_logits
from tests.engine.native.models import HALF_CACHE, assert_same_bits, load, logits_of, step

pytestmark = pytest.mark.usefixtures("one_torch_thread")
each_family = pytest.mark.parametrize("family", FAMILIES)

MIX = ("Q8_0", "Q4_0", "Q5_1", "F16", "Q4_1", "BF16", "Q5_0", "MXFP4")


def logits(file, **options):
    return logits_of(load(file.weights(), **options), IDS)


def bytes_taken(tensor):
    if isinstance(tensor, np.ndarray):
        return extension.kernel.vector_bytes(tensor.size)
    return extension.kernel.packed_bytes(tensor)


def mixed(name, values):
    """Routers too, though llama.cpp leaves them alone."""
    if values.ndim == 1 or values.shape[-1] % 32:
        return "F32"
    return MIX[zlib.crc32(name.encode()) % len(MIX)]


@each_family
def test_logits_agree_with_transformers(family):
    file, _, expected = converted(family)
    assert error(in_chunks(load(file.weights()), [100, 1, 1, 7]), expected) < 2e-5


@each_family
def test_mixed_types_give_the_logits_of_their_values(family):
    """By the median token, since rounding the inputs may send a few to other experts."""
    narrow, wide = converted(family).file.in_types(mixed)
    expected = logits(wide, formats=HALF_CACHE)
    assert 0 < np.median(np.std(logits(narrow) - expected, axis=1)) < 0.05 * np.std(expected)


@each_family
def test_spans_read_only_their_tensors_take_their_footprint_and_give_the_same_bits(family, monkeypatch):
    file = converted(family).file.in_types(mixed)[0]
    config, expected, hidden = file.config, logits(file), None
    footprint, new_model, taken = native.footprint(config), extension.kernel.new_model, []

    def measure(ends, parts, *rest):
        tensors = {id(each): each for _, entries in (ends, *parts) for role, each in entries if role in roles}
        taken.append(sum(map(bytes_taken, tensors.values())))
        return new_model(ends, parts, *rest)

    layout = Layout(Architecture.of(config))
    whole = Blocks(0, config["num_hidden_layers"])
    slots = [layout.embedding, layout.head, layout.final_norm]
    roles = {slot.role for slot in slots + [slot for part in layout.parts(whole) for slot in part.slots]}
    monkeypatch.setattr(extension.kernel, "new_model", measure)
    for blocks in (whole, *(Blocks(block, block + 1) for block in range(whole.end))):
        reads = []
        backend = load(file.weights(reads), blocks)
        needed = set(tensors_of_span(config, file.contents, blocks))
        assert {name for name, _ in reads} == needed - {"rope_factors_long.weight"}  # llama.cpp's alone
        assert taken.pop() == footprint.weights(blocks)
        assert backend.info.cache == footprint.cache
        if blocks != whole:
            hidden = step(backend, backend.new_state(blocks), 0, IDS, hidden)
    assert_same_bits(backend.logits(hidden), expected)


@pytest.mark.parametrize(
    ("family", "option", "tensor"),
    [
        ("granite", "fuse_qkv", "blk.0.attn_qkv.bias"),
        ("qwen3.5-moe", "fuse_gate_up_exps", "blk.0.ffn_gate_up_exps.weight"),
    ],
)
def test_fused_tensors_give_the_same_bits(family, option, tensor):
    fused = converted(family, **{option: True}).file
    assert tensor in fused.tensors
    assert_same_bits(logits(fused), logits(converted(family).file))


def _each_expert_apart(file):
    stacks = {name: values for name, (_, values) in file.tensors.items() if "_exps" in name}
    apart = {name.replace("_exps", f".{i}"): each for name in stacks for i, each in enumerate(stacks[name])}
    return file.changed(tensors=dict.fromkeys(stacks) | apart)


def test_experts_that_are_stored_apart_must_be_complete_and_take_the_same_inputs():
    file, odd = _each_expert_apart(converted("mixtral").file), "blk.1.ffn_up.5.weight"
    assert f"lacks the tensor {odd}" in native.declines_gguf(file.changed(tensors={odd: None}).config)
    mixture = file.in_types(lambda name, _: "Q8_0" if name == odd else "F32")[0]
    assert f"{odd} and blk.1.ffn_up.0.weight mix F32 and Q8_0" in native.declines_gguf(mixture.config)


def _ollamas_gpt_oss(file):
    names = ("attn_output", "attn_out"), ("sinks.weight", "sinks"), ("post_attention_norm", "ffn_norm")
    absent = ("rope.scaling.type", "rope.scaling.yarn_truncate", "expert_feed_forward_length")
    return file.changed({f"{{}}.{key}": None for key in absent}).respelled(("gpt-oss", "gptoss"), *names)


def _ollamas_qwen3_5(file):
    keys = {"{}.attention.head_count_kv": [0, 0, 0, 2, 2], "{}.ssm.v_head_reordered": True}
    others = dict.fromkeys(
        ["v.pos_embed.weight", "mtp.fc.weight", "blk.4.nextn.enorm.weight"], np.ones(3, "f")
    )
    return file.changed(keys, others).respelled(("ssm_dt.bias", "ssm_dt"))


def _ollamas_ministral(file):
    return file.respelled(
        ("attention.temperature_scale", "rope.scaling_beta"), ("yarn_log_multiplier", "mscale_all_dim")
    )


@pytest.mark.parametrize(
    ("family", "respell"),
    [
        ("mixtral", _each_expert_apart),
        ("gpt_oss", _ollamas_gpt_oss),
        ("qwen3.5", _ollamas_qwen3_5),
        ("ministral 3", _ollamas_ministral),
        ("gemma 3", lambda file: file.respelled(("freq_base_swa", "local.freq_base"))),
        ("qwen3", lambda file: file.respelled(("qwen3", "qwen3vl")).changed({"{}.n_deepstack_layers": 3})),
        ("qwen3_moe", lambda file: file.respelled(("qwen3", "qwen3vl"))),
    ],
)
def test_other_spellings_give_the_same_bits(family, respell):
    file = converted(family).file
    assert respell(file).contents != file.contents
    assert_same_bits(logits(respell(file)), logits(file))


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gemma 4", "gemma4.attention.shared_kv_layers", 2),
        ("gemma 4", "gemma4.embedding_length_per_layer_input", 256),
        ("gemma 4", "gemma4.expert_count", 128),
        ("gemma 4", "gemma4.attention.sliding_window_pattern", [True] * 4),
        ("gemma 3", "gemma3.attention.sliding_window_pattern", [True] * 8),
        ("qwen3_moe", "qwen3moe.expert_count", 2**31),
        ("qwen3_moe", "qwen3moe.expert_gating_func", 2),
        ("qwen3.5-moe", "qwen35moe.norm_top_k_prob", False),
        ("gpt_oss", "gpt-oss.rope.freq_base_swa", 10.0),
    ],
)
def test_what_a_family_would_compute_differently_is_named(family, key, value):
    try:
        reason = native.declines(converted(family).file.changed({key: value}).config)
    except SetupError as damage:
        reason = str(damage)
    assert key in reason


@pytest.mark.parametrize("family", ["ministral 3", "phi-4 mini", "qwen3.5-moe", "gemma 4"])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_value_of_any_key_is_run_or_refused(family):
    file, outcomes = converted(family).file, set()
    prefix = f"{file.metadata['general.architecture']}."
    odd = (
        None,
        0,
        1,
        3,
        1024,
        2**20,
        2**24,
        2**63,
        -1,
        1.0,
        1e-45,
        3e38,
        np.inf,
        True,
        "x",
        [],
        [[1]],
        [0.5],
    )
    for key, value in product([key for key in file.metadata if key.startswith(prefix)], odd):
        try:
            config = file.changed({key: value}).config
        except SetupError:
            outcomes.add("refused")
        else:
            outcomes.add("declined" if native.declines_gguf(config) else "run")
    assert outcomes == {"refused", "declined", "run"}


@pytest.mark.parametrize("family", ["llama 3", "qwen3.5"])  # whose rows or heads the converter reorders
def test_an_adapter_made_for_the_original_agrees_with_merged_weights(family):
    file, model, unadapted = converted(family)
    random, merged, factors = np.random.default_rng(0), copy.deepcopy(model), {}
    for name, _, outputs, inputs in native.linear_layers(file.config):
        down, up = (random.normal(0, 0.1, shape).astype("f") for shape in [(3, inputs), (outputs, 3)])
        factors[name] = Factors(down, up)
        merged.get_submodule(name).weight += torch.from_numpy(up @ down)
    (backend := load(file.weights())).add_adapter("digest", factors)
    expected = their_logits(merged)
    assert error(in_chunks(backend, [200, 1], "digest"), expected) < 2e-5 < error(unadapted, expected)


def test_gradients_through_tiled_heads_agree_with_autograd():
    file, model, _ = converted("qwen3.5")
    backend, whole = load(file.weights()), Blocks(0, 4)
    hidden, gradient = noise(LENGTHS, backend.width)
    ours = backward(Runner(backend, file.checkpoint().info, follow=None), whole, LENGTHS, hidden, gradient)
    assert error(ours, autograd(model, whole, LENGTHS, hidden, gradient)[1]) < 2e-5


@each_family
def test_the_ends_that_fine_tuning_keeps_local_are_the_originals(family):
    file, model, _ = converted(family)
    ends, ids = load_ends(SplitModel(file.config), file.weights(), torch.float32), torch.tensor(IDS)
    ours, theirs = (each.lm_head(each.model.norm(each.model.embed_tokens(ids))) for each in (ends, model))
    torch.testing.assert_close(ours, theirs)
