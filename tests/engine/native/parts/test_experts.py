"""What families/test_rows.py leaves out: how experts lie on disk, MXFP4, and sizes."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from peerd.engine import native
from peerd.engine import torch as torch_engine
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.layout import Layout
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.differentiating import backward, noise
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.native.families.rows import ROWS
from tests.engine.native.families.test_rows import IDS, in_chunks, save_random
from tests.engine.native.models import EXACT, INT4, INT8, WHOLE, assert_same_bits, load, logits_of, step
from tests.engine.native.span.test_backward import engine_of

pytestmark = pytest.mark.usefixtures("one_torch_thread")

MXFP4 = {"quantization_config": {"quant_method": "mxfp4"}}
FP4 = torch.tensor([sign * size for sign in (1.0, -1.0) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def weights_of(folder):
    return checkpoint_of(folder).weights(quiet)


def variation(folder, target, tensors, **changes):
    shutil.copytree(folder, target)
    save_file({name: each.contiguous() for name, each in tensors.items()}, target / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(config | changes))
    return weights_of(target)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen")
    save_random(folder, ROWS["qwen3_moe"])
    return folder


def mxfp4_twins(parent):
    """A checkpoint in MXFP4, and one with the same experts in float32."""
    (folder := parent / "model").mkdir()
    save_random(folder, ROWS["gpt_oss"] | {"hidden_size": 96, "intermediate_size": 160})
    packed, widened = (load_file(folder / "model.safetensors") for _ in range(2))
    for name in [name for name in packed if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, columns, rows = packed.pop(name).shape
        pairs = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
        exponents = torch.randint(120, 124, pairs.shape[:-1], dtype=torch.uint8)
        exponents[:, 0, 0] = 0
        packed |= {f"{name}_blocks": pairs, f"{name}_scales": exponents}
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()
        widened[name] = (FP4[codes] * torch.exp2(exponents - 127.0)[..., None]).flatten(-2).mT
    return (
        variation(folder, folder.with_name("packed"), packed, **MXFP4),
        variation(folder, folder.with_name("widened"), widened),
    )


@pytest.fixture(scope="module")
def mxfp4(tmp_path_factory):
    return mxfp4_twins(tmp_path_factory.mktemp("mxfp4"))


@pytest.mark.parametrize("name", ["qwen2_moe", "qwen3_moe", "mixtral", "granitemoe", "gpt_oss"])
def test_an_adapter_may_change_all_that_it_may_through_transformers(name):
    theirs = torch_engine.linear_layers(torch_engine.SplitModel(ROWS[name]))
    assert set(native.linear_layers(ROWS[name])) == set(theirs)


def test_stacked_experts_give_the_bits_of_separate_ones(qwen, tmp_path):
    stacked = AutoModelForCausalLM.from_pretrained(qwen, dtype=torch.bfloat16).state_dict()
    separate, stacked = weights_of(qwen), variation(qwen, tmp_path / "stacked", stacked)
    assert [("model.layers.0.mlp.experts.down_proj" in each) for each in (separate, stacked)] == [False, True]
    assert_same_bits(logits_of(load(stacked), IDS), logits_of(load(separate), IDS))
    stacked.config["num_experts"] -= 1
    with pytest.raises(SetupError, match=r"gate_up_proj has the shape \(70, .* implies \(69, "):
        load(stacked)


def test_experts_of_mixed_dtypes_are_declined(qwen, tmp_path):
    tensors, name = load_file(qwen / "model.safetensors"), "model.layers.0.mlp.experts.1.up_proj.weight"
    mixed = variation(qwen, tmp_path / "mixed", tensors | {name: tensors[name].float()})
    assert name in native.declines_weights(mixed, WHOLE)


def test_an_expert_that_no_token_chooses_is_not_read(qwen):
    expected, read = logits_of(load(weights_of(qwen)), IDS[:1]), 0
    weights = weights_of(qwen)
    original = weights.read
    for expert in range(ROWS["qwen3_moe"]["num_experts"]):
        broken = f"model.layers.0.mlp.experts.{expert}.down_proj.weight"
        weights.read = lambda name, *rows, broken=broken: (
            original(name, *rows) | np.uint16(0x7FC0 * (name == broken))
        )
        read += not np.array_equal(logits_of(load(weights), IDS[:1]), expected)
    assert read == ROWS["qwen3_moe"]["num_experts_per_tok"]


@pytest.mark.parametrize("formats", [EXACT, INT8], ids=["exact", "int8"])
def test_a_token_that_is_not_finite_harms_no_later_one(qwen, formats):
    backend = load(weights_of(qwen), formats=formats)
    expected, broken = logits_of(backend, IDS[:9]), np.full((9, backend.width), np.nan, np.float32)
    assert np.isnan(step(backend, backend.new_state(WHOLE), 0, IDS[:9], broken)).all()
    assert_same_bits(logits_of(backend, IDS[:9]), expected)


@pytest.mark.parametrize("variant", native.variants())
def test_mxfp4_gives_the_bits_of_its_values_in_float32(mxfp4, variant):
    packed, widened = load(mxfp4[0], variant=variant), load(mxfp4[1])
    assert_same_bits(in_chunks(packed, [1, 2, 5, 9, 61]), logits_of(widened, IDS))
    hidden, gradient = noise([40], packed.width)
    engines = engine_of(mxfp4[0], variant=variant), engine_of(mxfp4[1])
    assert_same_bits(*(backward(engine, WHOLE, [40], hidden, gradient) for engine in engines))


def test_quantising_rounds_only_the_inputs_of_mxfp4(mxfp4):
    packed, widened = mxfp4
    exact, expected = logits_of(load(packed), IDS), logits_of(load(packed, formats=INT8), IDS)
    for variant in native.variants():
        assert_same_bits(in_chunks(load(packed, variant=variant, formats=INT8), [1, 2, 5, 9, 61]), expected)
    rounded = logits_of(load(widened, formats=INT8), IDS)
    ours, theirs = (np.median(np.std(each - exact, axis=1)) for each in (expected, rounded))
    assert 0 < ours < theirs


def test_kept_weights_hold_the_router_and_mxfp4(mxfp4, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    packed = mxfp4[0]
    for opening in lambda: packed, lambda: pytest.fail("the checkpoint was opened again"):
        kept = native.load_kept(
            packed.config, "digest", opening, WHOLE, threads=2, progress=quiet, formats=INT4
        )
        assert_same_bits(logits_of(kept, IDS), logits_of(load(packed, formats=INT4), IDS))


QWEN3_30B = {"model_type": "qwen3_moe", "num_hidden_layers": 48, "head_dim": 128}
GPT_OSS_20B = {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32, **MXFP4}


@pytest.mark.parametrize(("config", "most", "share"), [(QWEN3_30B, 18e9, 0.094), (GPT_OSS_20B, 13e9, 0.153)])
def test_all_experts_take_memory_and_a_token_reads_the_chosen(config, most, share):
    sizes = native.footprint(config, "bfloat16", INT4)
    assert sizes.weights(Blocks(0, config["num_hidden_layers"])) < most
    assert sum(sizes.block_reads) / sum(sizes.block_bytes) == pytest.approx(share, abs=0.003)
    layout = Layout(Architecture.of(config), INT4)
    [router] = [slot for slot in layout.block(0)[1].slots if slot.role == "router.weight"]
    assert layout.format_of(router, "bfloat16") == "float32"
