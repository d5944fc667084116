import json
import subprocess
import sys
from itertools import product

import pytest

from peerd.engine.choice import EngineOptions, choose_path
from peerd.engine.engines import footprint, load_engine
from peerd.engine.files.weights import Safetensors
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.driving import PATHS, checkpoint_of, load
from tests.models import CHAT_MODEL, GPT2_MODEL, save_tiny_llama


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("start", "end", "ends"),
    [(0, 2, {"embed_tokens"}), (2, 4, set()), (4, 6, {"embed_tokens", "norm"})],
)
def test_only_the_spans_tensors_are_read(tiny, monkeypatch, path, start, end, ends):
    read, parts = Safetensors.read, set()

    def recording(self, name, *rows, **options):
        parts.add(name.removeprefix("model.").removeprefix("layers.").partition(".")[0])
        return read(self, name, *rows, **options)

    monkeypatch.setattr(Safetensors, "read", recording)
    load(tiny, start, end, path)
    assert parts == ends | {str(index) for index in range(start, end)}


@pytest.mark.parametrize("blocks", [Blocks(0, 2), Blocks(2, 4), Blocks(4, 6), Blocks(0, 6)], ids=str)
def test_the_footprint_is_what_transformers_holds(tiny, blocks):
    predicted = footprint(checkpoint_of(tiny), EngineOptions(1, "transformers"))
    engine = load(tiny, blocks.start, blocks.end, "transformers")
    held = [getattr(weight, "stored", weight) for weight in engine._backend._model.parameters()]
    assert predicted.weights(blocks) == sum(weight.nbytes for weight in held)
    assert predicted.cache == engine.info.cache


def test_native_is_the_default_where_it_applies(tiny):
    assert choose_path(checkpoint_of(tiny), EngineOptions(1)) == ("native", None)
    assert footprint(checkpoint_of(tiny), EngineOptions(1)).cache == load(tiny, 0, 1).info.cache
    gpt2 = checkpoint_of(GPT2_MODEL)
    path, reason = choose_path(gpt2, EngineOptions(1))
    assert path == "transformers" and reason
    with pytest.raises(SetupError, match="native kernel cannot run"):
        choose_path(gpt2, EngineOptions(1, "native"))


def test_each_format_is_loaded_reported_and_predicted(tiny):
    checkpoint, blocks = checkpoint_of(tiny), Blocks(0, 6)
    infos, sizes = {}, {}
    for choice in product(["none", "int8", "int4"], ["auto", "float32", "float16"]):
        options = EngineOptions(1, "auto", *choice)
        infos[choice] = info = load_engine(checkpoint, blocks, options, lambda *_: None).info
        predicted = footprint(checkpoint, options)
        assert (info.quantization, info.cache) == (options.quantize, predicted.cache)
        sizes[options.quantize] = predicted.weights(blocks)
    assert sizes["none"] > sizes["int8"] > sizes["int4"]
    assert len({info.precision for info in infos.values()}) == 6
    for quantize, default in [("none", "float32"), ("int8", "float16"), ("int4", "float16")]:
        assert infos[quantize, "auto"] == infos[quantize, default]


@pytest.mark.parametrize(
    ("choice", "complaint"),
    [
        ({"quantize": "int4"}, "Quantising to int4 needs the native kernel"),
        ({"cache_dtype": "float16"}, "float16 cache needs the native kernel"),
        ({"quantize": "q4_0"}, "Choose from none, int8, int4"),
    ],
)
def test_transformers_refuses_the_kernels_formats(tiny, choice, complaint):
    for model, path in [(tiny, "transformers"), (GPT2_MODEL, "auto")]:
        checkpoint, options = checkpoint_of(model), EngineOptions(1, path, **choice)
        with pytest.raises(SetupError, match=complaint):
            footprint(checkpoint, options)
        with pytest.raises(SetupError, match=complaint):
            load_engine(checkpoint, Blocks(0, 1), options, lambda *_: None)


def test_the_native_path_imports_neither_torch_nor_transformers():
    program = f"""
import sys
from peerd.engine.files.checkpoint import open_checkpoint
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint, load_engine
from peerd.engine.chat.model_text import load_text
from peerd.protocol.engine import Work
from peerd.protocol.requests.chat import ChatMessage
from peerd.protocol.requests.options import Options
from peerd.protocol.model import Blocks

checkpoint = open_checkpoint({CHAT_MODEL!r}, progress=lambda *_: None)
footprint(checkpoint, EngineOptions(1))
engine = load_engine(checkpoint, Blocks(0, 1), EngineOptions(1), lambda *_: None)
text = load_text(checkpoint)
ids = text.encode(text.render_chat([ChatMessage("user", "Hello")], Options())[0], first=False)
engine.run([Work(engine.new_cache(Blocks(0, 1)), ids, 0, outputs=1)])
print(sorted(sys.modules.keys() & {{"torch", "transformers", "libp2p"}}))
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (result.stdout, result.stderr) == ("[]\n", "")


@pytest.mark.parametrize(("start", "end"), [(0, 7), (3, 3), (4, 2)])
def test_a_bad_range_names_the_good_one(tiny, start, end):
    with pytest.raises(SetupError, match="within 0:6"):
        load(tiny, start, end)


@pytest.mark.parametrize("path", ["auto", "transformers"])
@pytest.mark.parametrize(
    ("change", "tensor"),
    [({"num_hidden_layers": 2}, r"layers\.1\."), ({"intermediate_size": 512}, r"mlp\.")],
)
def test_weights_that_do_not_fit_the_config_are_refused(tmp_path, path, change, tensor):
    config = save_tiny_llama(tmp_path, blocks=1) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SetupError, match=tensor):
        load(tmp_path, 0, change.get("num_hidden_layers", 1), path)


def test_a_models_own_code_is_never_run(tmp_path):
    code = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    save_tiny_llama(tmp_path, blocks=1, model_type="homemade", auto_map=code)
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(SetupError, match="never runs a model's own code"):
        load(tmp_path, 0, 1)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("path", PATHS)
def test_progress_can_abandon_loading(tiny, path):
    class Abandoned(Exception):
        pass

    def abandon(label, done, total):
        raise Abandoned

    with pytest.raises(Abandoned):
        load_engine(checkpoint_of(tiny), Blocks(0, 6), EngineOptions(1, path), abandon)
