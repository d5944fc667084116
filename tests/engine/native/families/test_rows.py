"""What every family must do. A new family is a row in rows.py."""

import copy
import inspect
import json
import re
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from peerd.engine import native
from peerd.engine.backend import Factors, Segment
from peerd.engine.native.architecture import family_named
from peerd.engine.runner import Runner
from peerd.protocol.model import Blocks
from tests.engine.differentiating import apart, autograd, backward, error, forward, least_bytes, noise
from tests.engine.driving import checkpoint_of, quiet
from tests.engine.native.families.rows import ROWS
from tests.engine.native.models import EXACT, INT4, INT8, assert_same_bits, load, logits_of, some_ids, step
from tests.models import save_tiny_tokenizer

pytestmark = pytest.mark.usefixtures("one_torch_thread")

IDS = some_ids(300)  # past a chunk of attention, and past every row's window
LENGTHS = (1, 70, 130)
each_format = pytest.mark.parametrize("formats", [EXACT, INT8, INT4], ids=["exact", "int8", "int4"])

# transformers reads these keys, but they leave a forward pass in float32 as it is.
HARMLESS = re.compile(
    r"_.*|output_.*|return_dict|use_cache|.*_token_id|.*dropout|.*_pdrop|dtype|torch_dtype|initializer_range"
    r"|name_or_path|.*_implementation|router_aux_loss_coef|router_jitter_noise|gradient_checkpointing"
    r"|base_model_.*_plan|decoder|generator|text_config|text_encoder|vision_.*"
    r"|vocab_size_per_layer_input|use_double_wide_mlp"  # only beside a key that is declined
)


def save_random(folder, config, kind=AutoModelForCausalLM):
    """transformers lays the tensors out. None keeps its initial value, which may hide a mistake."""
    save_tiny_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(config))
    torch.manual_seed(0)
    model = kind.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32)
    for values in model.state_dict().values():
        if values.ndim < 2:
            values.add_(torch.randn_like(values), alpha=0.2)
        else:
            values.normal_(0, values.shape[-1] ** -0.5)
    for name, values in model.state_dict().items():
        if name.endswith("A_log"):  # from heads that remember everything to those that remember nothing
            values.copy_(torch.linspace(-6, 3, len(values)))
    model.bfloat16().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module", params=ROWS)
def row(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("row")
    save_random(folder, ROWS[request.param])
    checkpoint = checkpoint_of(folder)
    # torch's grouped product refuses these uneven sizes.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    model.requires_grad_(False)
    whole, weights = Blocks(0, checkpoint.info.blocks), checkpoint.weights(quiet)
    return SimpleNamespace(
        checkpoint=checkpoint,
        model=model,
        whole=whole,
        logits=their_logits(model),
        load=lambda blocks=whole, **options: load(weights, blocks, **options),
    )


def their_logits(model):
    return model(torch.tensor([IDS])).logits[0].numpy()


def in_chunks(backend, sizes, adapter=None):
    state, logits, sizes = backend.new_state(backend.info.blocks, adapter), [], cycle(sizes)
    while (position := len(logits)) < len(IDS):
        logits.extend(backend.logits(step(backend, state, position, IDS[position : position + next(sizes)])))
    return np.array(logits)


def engine_of(row, **options):
    return Runner(row.load(**options), row.checkpoint.info, follow=None)


def keys_that_transformers_reads(row, monkeypatch):
    """While it builds and runs the model, whether or not the config has them."""
    kind, asked = type(row.model.config), set()
    get, config = kind.__getattribute__, copy.deepcopy(row.model.config)
    with monkeypatch.context() as patch:
        patch.setattr(kind, "__getattribute__", lambda self, key: asked.add(key) or get(self, key))
        their_logits(type(row.model)(config).requires_grad_(False).eval())
    fields = kind.__dataclass_fields__
    read = {key for key in asked if key in fields or not hasattr(kind, key)}
    aliases = {alias for pair in kind.attribute_map.items() if asked & set(pair) for alias in pair}
    return read | aliases | set(re.findall(r'kwargs\.(?:get|pop)\(\s*"(\w+)"', inspect.getsource(kind)))


def test_the_keys_that_a_family_ignores_are_ignored_by_transformers(row, monkeypatch):
    unknown = (
        keys_that_transformers_reads(row, monkeypatch) - family_named(row.model.config.model_type).known_keys
    )
    assert " ".join(sorted(key for key in unknown if not HARMLESS.fullmatch(key))) == ""


def test_a_familys_defaults_are_those_of_transformers(row):
    theirs = type(row.model.config)
    ours = family_named(theirs.model_type).complete({})
    shared = [key for key in ours.keys() & theirs.__dataclass_fields__ if ours[key] is not None]
    stated = {key: getattr(theirs, key, None) for key in shared if not HARMLESS.fullmatch(key)}
    stated = {key: value for key, value in stated.items() if value is not None}
    assert {key: ours[key] for key in stated} == stated


def test_logits_agree_with_transformers_through_a_cache(row):
    assert error(in_chunks(row.load(), [100, 1, 1, 7]), row.logits) < 2e-5


@pytest.mark.parametrize(("formats", "most"), [(INT8, 0.1), (INT4, 0.6)], ids=["int8", "int4"])
def test_quantised_logits_stay_near(row, formats, most):
    """By the median token, since rounding may send a few to other experts."""
    errors = np.std(logits_of(row.load(formats=formats), IDS) - row.logits, axis=1)
    assert 0 < np.median(errors) < most * np.std(row.logits)


@each_format
def test_no_chunk_variant_split_or_batch_changes_a_bit(row, formats):
    expected = logits_of(row.load(threads=1, formats=formats), IDS)
    for variant in native.variants():
        assert_same_bits(in_chunks(row.load(variant=variant, formats=formats), [1, 2, 7, 16, 61]), expected)

    hidden = None
    for block in range(row.whole.end):
        backend = row.load(Blocks(block, block + 1), formats=formats)
        hidden = step(backend, backend.new_state(backend.info.blocks), 0, IDS, hidden)
    assert_same_bits(backend.logits(hidden), expected)

    backend, spans, batch = row.load(threads=3, formats=formats), [(3, 4), (60, 70), (250, 262)], []
    for start, end in spans:
        batch.append(Segment(backend.new_state(row.whole), start, IDS[start:end], None))
        step(backend, batch[-1].state, 0, IDS[:start])
    for hidden, (start, end) in zip(backend.forward(batch), spans, strict=True):
        assert_same_bits(backend.logits(hidden), expected[start:end])


def test_gradients_agree_with_autograd(row):
    engine, (hidden, gradient) = engine_of(row), noise(LENGTHS, row.load().width)
    output, expected = autograd(row.model, row.whole, LENGTHS, hidden, gradient)
    assert error(forward(engine, row.whole, LENGTHS, hidden), output) < 2e-5
    assert error(backward(engine, row.whole, LENGTHS, hidden, gradient), expected) < 2e-5


@each_format
def test_no_budget_batch_or_variant_changes_a_bit_of_a_gradient(row, formats):
    engine, (hidden, gradient) = engine_of(row, formats=formats), noise(LENGTHS, row.load().width)
    expected = backward(engine, row.whole, LENGTHS, hidden, gradient)
    least = least_bytes(engine, row.whole, LENGTHS)
    assert_same_bits(backward(engine, row.whole, LENGTHS, hidden, gradient, least), expected)
    hidden, gradient, expected = (apart(rows, LENGTHS)[1] for rows in (hidden, gradient, expected))
    for variant in native.variants():
        other = engine_of(row, formats=formats, threads=3, variant=variant)
        assert_same_bits(backward(other, row.whole, LENGTHS[1:2], hidden, gradient), expected)


def test_an_adapter_of_every_layer_agrees_with_merged_weights(row):
    random, merged, factors = np.random.default_rng(0), copy.deepcopy(row.model), {}
    for name, _, outputs, inputs in native.linear_layers(row.checkpoint.config):
        down, up = (random.normal(0, 0.1, shape).astype("f") for shape in [(3, inputs), (outputs, 3)])
        factors[name] = Factors(down, up)
        merged.get_submodule(name).weight += torch.from_numpy(up @ down)
    (backend := row.load()).add_adapter("digest", factors)
    expected = their_logits(merged)
    assert error(in_chunks(backend, [200, 1], "digest"), expected) < 2e-5 < error(row.logits, expected)
