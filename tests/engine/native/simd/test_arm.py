"""The kernel, cross-compiled for arm64 and emulated, gives the bits that it gives here."""

import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from peerd.engine.files.weights import to_float32
from peerd.engine.native.architecture import Architecture
from peerd.engine.native.extension import kernel
from peerd.engine.native.layout import Layout
from peerd.engine.native.loading.stacked import Unstacked
from peerd.engine.runner import Runner
from peerd.protocol.model import Blocks
from tests.engine.differentiating import backward, forward
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.native.families.rows import ROWS
from tests.engine.native.families.test_rows import save_random
from tests.engine.native.formats import blocks
from tests.engine.native.formats.test_gguf import config_for
from tests.engine.native.models import (
    FORMATS,
    QWEN2_WITH_A_WINDOW,
    QWEN3_WITH_EVERYTHING,
    RandomWeights,
    assert_same_bits,
    load,
    logits_of,
    some_ids,
)
from tests.engine.native.parts.test_experts import mxfp4_twins

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SOURCE = Path(__file__).parents[4] / "engine/native/src"
FLAGS = ("-std=c++17", "-O1", "-pthread", "-ffp-contract=off", f"-I{SOURCE}")
IDS = some_ids(270)  # past a chunk of attention
WITH_DOT_PRODUCT, WITHOUT_DOT_PRODUCT = "cortex-a76", "cortex-a72"

pytestmark = pytest.mark.skipif(
    not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason=f"needs {COMPILER} and {EMULATOR}"
)


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    variants = sorted(SOURCE / "simd" / f"{name}.cpp" for name in ("neon", "portable"))
    # As one unit, the rest reads the standard headers only once.
    rest = [
        *sorted(set(SOURCE.rglob("*.cpp")) - {SOURCE / "python/module.cpp", *variants}),
        Path(__file__).with_name("driver.cpp"),
    ]
    (folder / "rest.cpp").write_text("".join(f'#include "{path}"\n' for path in rest))

    def compile_with(*arguments):
        subprocess.run([COMPILER, *FLAGS, *arguments], cwd=folder, check=True)

    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: compile_with("-c", source), ["rest.cpp", *variants]))
    compile_with("-static", *folder.glob("*.o"), "-o", "driver")
    return folder / "driver"


def job(weights, formats):
    layout, whole = (
        Layout(Architecture.of(weights.config), formats),
        Blocks(0, weights.config["num_hidden_layers"]),
    )
    slots = [layout.embedding, layout.head, layout.final_norm]
    slots += [slot for part in layout.parts(whole) for slot in part.slots]
    weights = Unstacked(weights, slots)

    def tensor(slot):
        dtype, values = weights.describe(slot.name)[0], weights.read(slot.name)
        if len(slot.shape) == 1:
            return to_float32(values)
        return dtype.encode(), layout.format_of(slot, dtype).encode(), np.int64(slot.shape), values

    return encoded(layout, {slot.name: tensor(slot) for slot in slots})


def gguf_job(layout, tensors):
    def tensor(dtype, rows):
        if rows.ndim == 1:
            return rows
        return dtype.encode(), dtype.encode(), np.int64(blocks.shape_of(dtype, rows)), rows

    return encoded(layout, {name: tensor(*each) for name, each in tensors.items()})


def encoded(layout, tensors):
    """A matrix is its dtype, its format, its shape and its rows."""
    ends, *parts = layout.recipes(Blocks(0, len(layout.model.blocks)), tensors)
    yield np.int64(len(parts))
    for kind, entries in ends, *parts:
        yield kind.encode()
        for name, value in entries:
            yield name.encode()
            yield from (b"", value) if isinstance(value, np.ndarray) else value
        yield b""
    yield from np.split(np.int64(IDS), np.cumsum([1, 2, 3, 4, 5]))


def emulate(driver, processor, variant, job, *mode):
    arrays = [memoryview(array).tobytes() for array in job]
    return subprocess.run(
        [EMULATOR, "-cpu", processor, driver, variant, *mode],
        input=b"".join(len(array).to_bytes(8, "little") + array for array in arrays),
        capture_output=True,
    )


@pytest.mark.parametrize(
    ("processor", "variant"), [(WITH_DOT_PRODUCT, "neon"), (WITHOUT_DOT_PRODUCT, "portable")]
)
@pytest.mark.parametrize(
    ("dtype", "name"),
    [
        ("float32", "exact"),
        ("float16", "exact"),
        ("bfloat16", "half cache"),
        ("bfloat16", "int8"),
        ("float16", "int4"),
    ],
)
def test_arm_gives_the_same_bits(driver, processor, variant, dtype, name):
    weights = RandomWeights(dtype, num_hidden_layers=1)
    result = emulate(driver, processor, variant, job(weights, FORMATS[name]))
    assert result.returncode == 0, result.stderr
    expected = logits_of(load(weights, formats=FORMATS[name]), IDS)
    assert_same_bits(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


@pytest.mark.parametrize("changes", [QWEN2_WITH_A_WINDOW, QWEN3_WITH_EVERYTHING], ids=["qwen2", "qwen3"])
def test_arm_gives_the_same_bits_in_other_families(driver, changes):
    weights = RandomWeights(**changes)
    result = emulate(driver, WITH_DOT_PRODUCT, "neon", job(weights, FORMATS["int8"]))
    assert result.returncode == 0, result.stderr
    expected = logits_of(load(weights, formats=FORMATS["int8"]), IDS)
    assert_same_bits(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


@pytest.mark.parametrize("name", ["granite", "phi-4 mini", "gemma 4", "qwen3.5"])
def test_arm_gives_the_same_bits_with_scales_fused_layers_gelu_and_the_delta_rule(driver, tmp_path, name):
    save_random(tmp_path, ROWS[name] | {"tie_word_embeddings": False})
    weights = checkpoint_of(tmp_path).weights(quiet)
    result = emulate(driver, WITH_DOT_PRODUCT, "neon", job(weights, FORMATS["int8"]))
    assert result.returncode == 0, result.stderr
    expected = logits_of(load(weights, formats=FORMATS["int8"]), IDS)
    assert_same_bits(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


@pytest.mark.parametrize("name", ["exact", "int8"])
def test_arm_gives_the_same_bits_with_experts_in_mxfp4(driver, tmp_path, name):
    weights, _ = mxfp4_twins(tmp_path)
    result = emulate(driver, WITH_DOT_PRODUCT, "neon", job(weights, FORMATS[name]))
    assert result.returncode == 0, result.stderr
    expected = logits_of(load(weights, formats=FORMATS[name]), IDS)
    assert_same_bits(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


@pytest.mark.parametrize("name", blocks.TYPES)
def test_arm_gives_the_same_bits_in_ggufs_types(driver, name):
    layout, tensors = blocks.random_tensors(config_for(name), lambda _: name)
    result = emulate(driver, WITH_DOT_PRODUCT, "neon", gguf_job(layout, tensors))
    assert result.returncode == 0, result.stderr
    expected = logits_of(blocks.backend(layout, tensors), IDS)
    assert_same_bits(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


@pytest.mark.parametrize("mixer", ["attention", "delta rule"])
def test_arm_gives_the_same_gradients(driver, tmp_path, mixer):
    weights, block = RandomWeights(num_hidden_layers=1, **QWEN3_WITH_EVERYTHING), Blocks(0, 1)
    if mixer == "delta rule":
        save_random(tmp_path, ROWS["qwen3.5"] | {"num_hidden_layers": 1})
        weights = checkpoint_of(tmp_path).weights(quiet)
    result = emulate(driver, WITH_DOT_PRODUCT, "neon", job(weights, FORMATS["int4"]), "back")
    assert result.returncode == 0, result.stderr
    backend, lengths = load(weights, formats=FORMATS["int4"]), [1, 2, 3, 4, 5, len(IDS) - 15]
    engine = Runner(backend, SimpleNamespace(context=len(IDS)), follow=None)
    hidden = np.empty((len(IDS), 78), np.float32)
    kernel.embed(backend.gradients.model, tuple(IDS), hidden)
    expected = backward(engine, block, lengths, hidden, forward(engine, block, lengths, hidden))
    assert_same_bits(np.frombuffer(result.stdout, np.float32).reshape(expected.shape), expected)


def test_neon_is_not_offered_without_the_dot_product(driver):
    result = emulate(driver, WITHOUT_DOT_PRODUCT, "neon", job(RandomWeights(), FORMATS["int8"]))
    assert b"cannot run that variant" in result.stderr
