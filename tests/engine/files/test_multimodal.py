"""A multimodal checkpoint's text model runs on either engine, and its other weights stay on the Hub."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from peerd.engine import native
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import load_backend
from peerd.engine.files.text_model import text_config
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks
from tests.engine.differentiating import error
from tests.engine.driving import PATHS, checkpoint_of, load, quiet
from tests.engine.mock_hub import NAME
from tests.engine.native.families.rows import ROWS, SIZES
from tests.engine.native.families.test_rows import save_random
from tests.engine.native.models import logits_of, some_ids

pytestmark = pytest.mark.usefixtures("one_torch_thread")

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 78}
IMAGE_ROPE = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [4, 4, 4]}
CONFIGS = {
    "mistral3": {"text_config": ROWS["mistral"], "vision_config": VISION, "tie_word_embeddings": False},
    "mistral3, tied": {"text_config": ROWS["mistral"], "vision_config": VISION, "tie_word_embeddings": True},
    "qwen3_vl": {
        "text_config": SIZES | {"model_type": "qwen3_vl_text", "rope_scaling": IMAGE_ROPE},
        "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]},
    },
    "qwen3_5": {"text_config": ROWS["qwen3.5"], "vision_config": QWEN_VISION},
    "mistral3, ministral": {
        "text_config": ROWS["ministral 3"],
        "vision_config": VISION,
        "tie_word_embeddings": True,
    },
    "gemma3": {"text_config": ROWS["gemma 3"], "vision_config": VISION, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": ROWS["gemma 4"] | {"pad_token_id": 0},
        "vision_config": VISION | {"num_key_value_heads": 2},
    },
}


@pytest.fixture
def hub_folder(tmp_path, name):
    """With a shard for the text model and one for the rest."""
    folder = tmp_path / "model"
    save_random(folder, CONFIGS[name] | {"model_type": name.partition(",")[0]}, AutoModelForImageTextToText)
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    files = {
        key: "text.safetensors" if "language_model" in key or "lm_head" in key else "rest.safetensors"
        for key in tensors
    }
    for file in "text.safetensors", "rest.safetensors":
        save_file({key: tensors[key] for key in tensors if files[key] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


@pytest.mark.parametrize("name", CONFIGS)
def test_both_engines_agree_with_the_whole_model_and_fetch_only_text(hub, hub_folder):
    ids, whole = some_ids(60), AutoModelForImageTextToText.from_pretrained(hub_folder, dtype=torch.float32)
    with torch.no_grad():
        expected = whole(torch.tensor([ids])).logits[0].numpy()
    checkpoint = checkpoint_of(NAME)
    for path in PATHS:
        backend = load_backend(checkpoint, Blocks(0, checkpoint.info.blocks), EngineOptions(1, path), quiet)
        assert error(logits_of(backend, ids), expected) < 2e-5
    checkpoint.fetch_weights(quiet)
    assert set(hub.downloaded_weights()) == {"text"}


def test_the_whole_models_dtype_and_packing_apply_to_its_text():
    whole = {"model_type": "mistral3", "text_config": SIZES, "torch_dtype": "bfloat16"}
    assert text_config(whole)["torch_dtype"] == "bfloat16"
    assert native.declines(text_config(whole)) is None
    packed = whole | {"quantization_config": {"quant_method": "fp8"}}
    assert "quantization_config" in native.declines(text_config(packed))


def test_a_model_that_transformers_knows_is_not_blamed_on_its_release(tiny, tmp_path):
    for file in tiny.iterdir():
        (tmp_path / file.name).write_bytes(file.read_bytes())
    AutoConfig.for_model("qwen2_vl").save_pretrained(tmp_path)
    with pytest.raises(
        SetupError, match=r"'qwen2_vl' is not a language model that peerd can run on text alone"
    ):
        load(tmp_path, 0, 1)
