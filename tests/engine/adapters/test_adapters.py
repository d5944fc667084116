"""LoRA adapters on both paths, against peft."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise

import msgspec
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from peerd.engine import native
from peerd.engine.backend import Segment
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint, load_engine, open_adapters
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.adapters import greedy_tokens, save_adapter
from tests.engine.driving import checkpoint_of, greedy, quiet
from tests.engine.mock_hub import NAME
from tests.engine.torch.checkpoints import save_family
from tests.models import save_tiny_llama

PROMPT = list(range(10, 70))
WHOLE = Blocks(0, 6)
PATTERNS = {
    "target_modules": "all-linear",
    "r": 30,  # three of them overflow a panel
    "lora_alpha": 20,
    "rank_pattern": {"v_proj": 7, r"layers\.1\.mlp\.up_proj": 70},
    "alpha_pattern": {"o_proj": 3},
}
SPARSE = {"target_modules": ["v_proj", "up_proj"], "layers_to_transform": [1, 3], "use_rslora": True}
V_PROJ = "base_model.model.model.layers.1.self_attn.v_proj"


@pytest.fixture(scope="module")
def made(tiny, tmp_path_factory):
    """By name: an adapter's folder, and peft's model."""
    folders = {name: tmp_path_factory.mktemp(name) for name in ("patterns", "sparse")}
    settings = {"patterns": PATTERNS, "sparse": SPARSE}
    return {name: (folder, save_adapter(folder, tiny, **settings[name])) for name, folder in folders.items()}


def opened(model, *folders):
    named = [(f"adapter{index}", str(folder)) for index, folder in enumerate(folders)]
    return open_adapters(checkpoint_of(model), named, quiet)


def split(model, boundaries, options):
    return [load_engine(checkpoint_of(model), Blocks(*ends), options, quiet) for ends in pairwise(boundaries)]


def logits_of(backends, digests, chunk=None):
    """Of one batch that holds the prompt once for each digest."""
    states = [[backend.new_state(backend.info.blocks, digest) for digest in digests] for backend in backends]
    chunks = []
    for start in range(0, len(PROMPT), chunk or len(PROMPT)):
        ids, hidden = PROMPT[start:][:chunk], [None] * len(digests)
        for backend, own in zip(backends, states, strict=True):
            hidden = backend.forward([Segment(s, start, ids, h) for s, h in zip(own, hidden, strict=True)])
        chunks.append([backends[-1].logits(rows) for rows in hidden])
    return np.concatenate(chunks, axis=1)


@torch.no_grad()
def assert_equals_peft(engines, references):
    digests = [adapter.digest for adapter in engines[0].info.adapters]
    *adapted, plain = logits_of([engine._backend for engine in engines], [*digests, None])
    for digest, logits, reference in zip(digests, adapted, references, strict=True):
        expected = reference(torch.tensor([PROMPT])).logits[0].numpy()
        scale = np.abs(expected).max()
        assert np.abs(logits - expected).max() < 1e-4 * scale < np.abs(plain - expected).max() / 100
        assert greedy(engines, PROMPT, 8, digest) == greedy_tokens(reference, PROMPT, 8)
    with references[0].disable_adapter():
        assert np.abs(plain - references[0](torch.tensor([PROMPT])).logits[0].numpy()).max() < 1e-4 * scale


@pytest.mark.parametrize("path", ["native", "transformers"])
def test_a_batch_of_two_adapters_and_none_equals_peft(tiny, made, path):
    folders, references = zip(*made.values(), strict=True)
    engines = split(tiny, [0, 2, 6], EngineOptions(1, path, adapters=opened(tiny, *folders)))
    assert engines[0].info.path == path
    assert_equals_peft(engines, references)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt2", {"target_modules": r".*\.(c_attn|c_fc|mlp\.c_proj)", "fan_in_fan_out": True}),
        ("gemma2", {"target_modules": "all-linear", "exclude_modules": ["k_proj"]}),
        ("gemma3", {"target_modules": "all-linear", "exclude_modules": ["k_proj"]}),
        ("phi3", {"target_modules": "all-linear"}),
    ],
)
def test_other_families_equal_peft(tmp_path, family, settings):
    model = save_family(tmp_path / "model", family)
    reference = save_adapter(tmp_path / "adapter", model, **settings)
    options = EngineOptions(1, adapters=opened(model, tmp_path / "adapter"))
    assert_equals_peft(split(model, [0, 1, 4], options), [reference])


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_the_kernel_gives_the_same_bits_whatever_the_split_batch_threads_and_variant(tiny, made, quantize):
    adapters, weights = opened(tiny, *(f for f, _ in made.values())), checkpoint_of(tiny).weights(quiet)

    def load(blocks, adapters=adapters, **options):
        backend = native.load(weights, blocks, progress=quiet, formats=native.Formats(quantize), **options)
        for adapter in adapters:
            backend.add_adapter(adapter.id.digest, adapter.read(blocks, quiet))
        return backend

    first, second = (adapter.id.digest for adapter in adapters)
    whole = load(WHOLE, threads=1)
    alone = {digest: logits_of([whole], [digest])[0] for digest in (first, second)}
    alone[None] = logits_of([load(WHOLE, (), threads=1)], [None])[0]
    digests = [first, None, first, second, second]
    other = native.variants()[-2:][0]  # the last one may emulate, which is slow
    halves = [load(Blocks(0, 1), threads=3), load(Blocks(1, 6), threads=2, variant=other)]
    for chunk in (None, 7):
        assert np.array_equal(logits_of(halves, digests, chunk), [alone[digest] for digest in digests])

    expected = made["patterns"][1](torch.tensor([PROMPT])).logits[0].detach().numpy()
    error, effect = (np.linalg.norm(alone[digest] - expected) for digest in (first, None))
    assert error < effect * {"none": 1e-4, "int8": 0.2, "int4": 0.8}[quantize]


@pytest.mark.parametrize(("path", "rows"), [("native", 64), ("transformers", 8)])
def test_the_footprint_grows_in_the_blocks_that_are_adapted(tiny, made, path, rows):
    plain = EngineOptions(1, path)
    sizes = [
        footprint(checkpoint_of(tiny), options).block_bytes
        for options in (plain, replace(plain, adapters=opened(tiny, made["sparse"][0])))
    ]
    extra = 4 * (2 * rows * 128 + 8 * (64 + 256))
    assert np.subtract(sizes[1], sizes[0]).tolist() == [0, extra, 0, extra, 0, 0]


def test_a_prefix_cannot_be_copied_to_another_adapter(tiny, made):
    (engine,) = split(tiny, [0, 6], EngineOptions(1, adapters=opened(tiny, made["sparse"][0])))
    with pytest.raises(ValueError, match="adapter"):
        engine.copy_prefix(
            engine.new_cache(WHOLE), engine.new_cache(WHOLE, engine.info.adapters[0].digest), 0
        )
    with pytest.raises(ValueError, match="no adapter"):
        engine.new_cache(WHOLE, "0" * 32)


def altered(folder, copy, settings=None, tensors=None):
    """A tensor of None is removed."""
    shutil.copytree(folder, copy)
    config, weights = copy / "adapter_config.json", copy / "adapter_model.safetensors"
    if settings:
        config.write_text(json.dumps(json.loads(config.read_text()) | settings))
    if tensors:
        save_file({k: v for k, v in (load_file(weights) | tensors).items() if v is not None}, weights)
    return copy


ZEROS = np.zeros((8, 128), np.float32)


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"use_dora": True}, {}, "use_dora"),
        ({"bias": "all"}, {}, "'bias'"),
        ({"lora_bias": True}, {}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, {}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"next_years_trick": 0}, {}, "next_years_trick"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"r": "8"}, {}, r"malformed.*\$\.r"),
        ({"r": 4}, {}, "shape"),
        ({"r": 10**30}, {}, "rank"),
        ({"lora_alpha": float("nan")}, {}, "not finite"),
        ({"rank_pattern": {"(": 8}}, {}, "bad pattern"),
        ({"layers_to_transform": [1]}, {}, "layers.3.*does not target"),
        ({}, {"base_model.model.lm_head.lora_A.weight": ZEROS}, "lm_head.*only plain LoRA"),
        ({}, {"base_model.model.model.embed_tokens.lora_embedding_A": ZEROS}, "embed_tokens"),
        ({}, {f"{V_PROJ}.lora_A.weight": ZEROS + np.inf}, "not finite for model.layers.1.self_attn.v_proj"),
        ({}, {f"{V_PROJ}.lora_A.weight": ZEROS.astype(np.int8)}, "I8"),
        ({}, {f"{V_PROJ}.lora_B.weight": None}, "lacks the tensor"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(tiny, made, tmp_path, settings, tensors, cause):
    with pytest.raises(SetupError, match=f"^The adapter adapter0 .*\\) .*{cause}"):
        opened(tiny, altered(made["sparse"][0], tmp_path / "copy", settings, tensors))


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"blocks": 5}, "no block has a linear layer 'model.layers.5"),
        ({"blocks": 7}, "it targets model.layers.6"),
        ({"intermediate_size": 64}, "has the shape"),
    ],
)
def test_an_adapter_made_for_another_model_is_refused(made, tmp_path, other, cause):
    with pytest.raises(SetupError, match=f"made for another model.*{cause}"):
        opened(save_tiny_llama(tmp_path, **other), made["patterns"][0])


def test_only_a_clearly_different_hub_name_is_refused(tiny, made, tmp_path):
    checkpoint = checkpoint_of(tiny)
    manifest = msgspec.structs.replace(checkpoint.info.manifest, name="acme/Tiny-1B", revision="abc")
    checkpoint = replace(checkpoint, info=msgspec.structs.replace(checkpoint.info, manifest=manifest))

    def open_naming(base):
        copy = altered(
            made["sparse"][0], tmp_path / base.replace("/", "_"), {"base_model_name_or_path": base}
        )
        return open_adapters(checkpoint, [("poet", str(copy))], quiet)

    for base in ("acme/Tiny-1B", "mirror/tiny-1b-bnb-4bit", "/data/base", "./base"):
        open_naming(base)
    with pytest.raises(SetupError, match=r"another model.*acme/Tiny-1B-Instruct"):
        open_naming("acme/Tiny-1B-Instruct")


def test_a_pickle_or_a_file_that_has_changed_is_never_loaded(tiny, made, tmp_path):
    copy = altered(made["sparse"][0], tmp_path / "copy")
    options, weights = EngineOptions(1, adapters=opened(tiny, copy)), copy / "adapter_model.safetensors"
    shutil.copy(made["patterns"][0] / weights.name, weights)
    with pytest.raises(SetupError, match="has changed"):
        split(tiny, [0, 6], options)
    weights.rename(copy / "adapter_model.bin")
    with pytest.raises(SetupError, match="never loads pickles"):
        opened(tiny, copy)


def test_a_native_peer_imports_neither_torch_nor_peft(tiny, made):
    script = """if True:
        import sys

        from peerd.engine.choice import EngineOptions
        from peerd.engine.engines import footprint, load_engine, open_adapters
        from peerd.protocol.model import Blocks
        from tests.engine.driving import checkpoint_of, quiet
        checkpoint = checkpoint_of(sys.argv[1])
        options = EngineOptions(1, adapters=open_adapters(checkpoint, [("poet", sys.argv[2])], quiet))
        footprint(checkpoint, options), load_engine(checkpoint, Blocks(0, 6), options, quiet)
        assert not {"torch", "peft", "transformers"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script, tiny, made["sparse"][0]], check=True)


class TestFromTheHub:
    @pytest.fixture
    def hub_folder(self, made, tmp_path):
        return altered(made["sparse"][0], tmp_path / "served")

    def test_it_has_the_digest_of_its_copy_in_a_folder(self, tiny, made, hub):
        downloaded, same, other = opened(tiny, NAME, made["sparse"][0], made["patterns"][0])
        assert downloaded.id.digest == same.id.digest != other.id.digest
