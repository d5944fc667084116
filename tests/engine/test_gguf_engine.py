"""What a GGUF model is refused for, what it reports, and the memory that loading it takes."""

import re
import subprocess
import sys

import numpy as np
import psutil
import pytest

from peerd.engine.choice import EngineOptions, can_quantize
from peerd.engine.engines import footprint, load_backend
from peerd.engine.files.gguf.storage import BLOCK_TYPES
from peerd.engine.native import extension
from peerd.engine.native.loading import packing
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.files.gguf.in_memory import NAME, plain_llama
from tests.engine.native.models import assert_same_bits, load, logits_of

LLAMA, WHOLE = plain_llama(), Blocks(0, 2)


def in_type(kind, file=LLAMA):
    return file.in_types(lambda _, values: kind if values.ndim > 1 else "F32")[0]


def loaded(file, **options):
    return load_backend(file.checkpoint(), WHOLE, EngineOptions(1, **options), lambda *_: None)


def test_the_block_types_that_are_accepted_are_the_kernels():
    assert BLOCK_TYPES.keys() == {name for name in extension.kernel.stored_formats() if name[0].isupper()}


@pytest.mark.parametrize(
    ("tensor", "values", "message"),
    [
        ("blk.1.ffn_up.weight", None, "lacks the tensor blk.1.ffn_up.weight"),
        ("output_norm.weight", None, "lacks the tensor output_norm.weight"),
        ("blk.1.attn_q.bias", np.ones(64), "lacks the tensor blk.0.attn_q.bias"),
        ("blk.1.attn_q_norm.weight", np.ones(16), "holds the tensor 'blk.1.attn_q_norm.weight'"),
        ("blk.1.ffn_up.scale", np.ones(1), "holds the tensor 'blk.1.ffn_up.scale'"),
        ("blk.1.attn_qkv.weight", np.ones((192, 64)), "holds the tensor 'blk.1.attn_qkv.weight'"),
        ("blk.1.ffn_gate.weight", np.ones((64, 96)), "(64, 96), but its metadata implies (96, 64)"),
        ("blk.1.ffn_norm.weight", np.ones((64, 1)), "blk.1.ffn_norm.weight has the shape (64, 1)"),
        ("output.weight", np.ones((130, 64)), "output.weight has the shape (130, 64)"),
    ],
)
def test_a_tensor_that_is_missing_misshapen_or_left_over_is_named_from_the_header(tensor, values, message):
    checkpoint = LLAMA.changed(tensors={tensor: values}).checkpoint()
    del checkpoint.weights
    with pytest.raises(SetupError, match=f"cannot run {NAME}: .*{re.escape(message)}"):
        footprint(checkpoint, EngineOptions(1, "native"))


def test_an_architecture_that_the_kernel_lacks_opens_and_is_refused_as_the_engine_is_chosen():
    checkpoint = LLAMA.respelled(("llama", "deepseek2")).checkpoint()
    with pytest.raises(SetupError, match="it lacks the architecture 'deepseek2'"):
        footprint(checkpoint, EngineOptions(1, "native"))


def test_blocks_that_only_the_metadata_has_are_refused():
    with pytest.raises(SetupError, match="lacks the tensors of block 2"):
        footprint(LLAMA.changed({"{}.block_count": 512}).checkpoint(), EngineOptions(1))


@pytest.mark.parametrize("divisors", [[1] * 7, [1] * 7 + [0], [1] * 7 + [np.nan]])
def test_unusable_factors_of_rope_are_refused(divisors):
    with pytest.raises(SetupError, match=f"cannot run {NAME}: RoPE's factors"):
        loaded(LLAMA.changed(tensors={"rope_freqs.weight": np.array(divisors, np.float32)}))


def test_only_some_layers_may_have_biases():
    zeros = {f"blk.{block}.attn_output.bias": np.zeros(64, np.float32) for block in (0, 1)}
    np.testing.assert_allclose(
        *(logits_of(loaded(f), [1, 2]) for f in (LLAMA.changed({}, zeros), LLAMA)), atol=1e-6
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4"}, "runs as it is stored, in Q8_0. Leave out --quantize"),
        ({"path": "transformers"}, "transformers does not run. Leave out --engine"),
        ({"device": "cuda:0", "path": "native"}, "runs only on the CPU. Leave out --engine"),
        ({"path": "llamacpp", "cache_dtype": "float32"}, "16 bits. Leave out --cache-dtype"),
    ],
)
def test_options_that_a_gguf_model_cannot_honour_are_refused(options, message):
    with pytest.raises(SetupError, match=message):
        loaded(in_type("Q8_0"), **options)
    assert not can_quantize(LLAMA.checkpoint())


@pytest.mark.parametrize(
    ("kind", "cache", "precision"),
    [("Q4_0", "auto", "Q4_0-float16"), ("Q4_0", "float32", "Q4_0-float32"), ("F16", "auto", "F16-float32")],
)
def test_a_span_reports_the_files_quantisation(kind, cache, precision):
    info = loaded(in_type(kind), cache_dtype=cache).info
    assert (info.path, info.quantization) == ("native", kind)
    assert info.precision.endswith(precision)


def test_slices_that_cut_heads_read_each_byte_once_and_change_no_bit(monkeypatch):
    file, reads = in_type("Q8_0", plain_llama(width=96, heads=4)), []
    expected = logits_of(load(file.weights()), [1, 2, 3])
    monkeypatch.setattr(packing, "SLICE_BYTES", 1)
    assert_same_bits(logits_of(load(file.weights(reads)), [1, 2, 3]), expected)
    assert sum(size for _, size in reads) == sum(values.nbytes for _, values in file.tensors.values())


def test_weights_arrive_in_slices_and_take_about_their_size_in_the_file():
    file, reads = in_type("Q8_0", plain_llama(width=256, inner=4096, vocabulary=65_536)), []
    before = psutil.Process().memory_info().rss
    backend = load(file.weights(reads), threads=1)
    grown = psutil.Process().memory_info().rss - before
    stored = sum(values.nbytes for _, values in file.tensors.values())
    assert footprint(file.checkpoint(), EngineOptions(1)).weights(backend.info.blocks) < 1.1 * stored
    assert grown < 1.1 * stored + 8 * packing.SLICE_BYTES
    assert max(size for _, size in reads) <= packing.SLICE_BYTES


def test_loading_imports_neither_torch_nor_transformers():
    program = """
import sys
from peerd.engine import engines
from peerd.engine.hardware import devices
from tests.engine.files.gguf.in_memory import plain_llama
checkpoint, options = plain_llama().checkpoint(), engines.EngineOptions(1)
devices.cards.may_have_cuda, devices.cards.vendors = lambda: True, lambda: ["NVIDIA"]
devices.unused_gpus(["auto"], devices.choose_devices(["auto"], checkpoint, options), checkpoint, options)
engines.stored_footprint(checkpoint, engines.Blocks(0, 2), options, print)
engines.load_backend(checkpoint, engines.Blocks(0, 2), options, lambda *_: None)
sys.exit(" ".join(sys.modules.keys() & {"torch", "transformers"}) or 0)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
