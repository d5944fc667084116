"""What a checkpoint says about making a vector, in the files that sentence-transformers writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from peerd.engine.embedding.files import EncoderFiles
from peerd.engine.files.checkpoint import CONFIG, WEIGHTS
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Positive

Stated = TypeVar("Stated", bound=msgspec.Struct)

_MODULES = "modules.json"
_MODEL_SETTINGS = "config_sentence_transformers.json"
_TRANSFORMER_SETTINGS = [
    f"sentence_{family}_config.json"
    for family in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Each mode's older switch, in the order in which several are joined.
_POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
_ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid")
# Settings that are not supported, with the values at which they do nothing.
_NEUTRAL: dict[str, Any] = {
    "transformer_task": ("feature-extraction",),
    "modality_config": ({"text": {"method": "forward", "method_output_name": "last_hidden_state"}},),
    "module_input_name": ("sentence_embedding",),
    "module_output_name": ("sentence_embedding", "token_embeddings"),
    "unpad_inputs": (True,),
}


class _Module(msgspec.Struct, frozen=True):
    type: str
    path: Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*)?$")] = ""  # so that it stays inside the model

    @property
    def kind(self) -> str:
        return self.type.rpartition(".")[2] if self.type.startswith("sentence_transformers.") else self.type


class _ModelSettings(msgspec.Struct, frozen=True):
    model_type: str = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None


class _TransformerSettings(msgspec.Struct, frozen=True):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False


class _PoolingSettings(msgspec.Struct, frozen=True):
    pooling_mode: str | list[str] = []
    include_prompt: bool = True


class DenseSettings(msgspec.Struct, frozen=True):
    in_features: Positive
    out_features: Positive
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False

    @property
    def activation(self) -> str:
        return self.activation_function.rpartition(".")[2]


@dataclass(frozen=True)
class Dense:
    settings: DenseSettings
    weights: Path


class Normalize(msgspec.Struct, frozen=True):
    pass


@dataclass(frozen=True)
class Recipe:
    pooling: tuple[str, ...] = ("mean",)
    steps: tuple[Dense | Normalize, ...] = ()  # after pooling
    prompt: str = ""
    include_prompt: bool = True
    lower_case: bool = False
    max_tokens: int | None = None
    width: int | None = None  # to which vectors are cut in the end


def read_recipe(files: EncoderFiles) -> Recipe:
    if not files.has(_MODULES):
        architectures = str(files.read(CONFIG, dict[str, Any]).get("architectures"))
        if "ForCausalLM" in architectures or "LMHeadModel" in architectures:
            raise _refusal(files, f"is a language model with no {_MODULES} to say how it embeds")
        return Recipe()
    model, modules = files.read(_MODEL_SETTINGS, _ModelSettings), files.read(_MODULES, list[_Module])
    if model.model_type != "SentenceTransformer":
        raise _refusal(files, f"is a {model.model_type}, which does not give one dense vector for a text")
    modules = [module for module in modules if module.kind != "Dropout"]
    for index, module in enumerate(modules):
        if module.kind not in {0: ["Transformer"], 1: ["Pooling"]}.get(index, ["Dense", "Normalize"]):
            raise _refusal(files, f"has the module {module.type} in place {index + 1} of {_MODULES}")
    if len(modules) < 2:
        raise _refusal(files, f"has no Pooling in {_MODULES}")
    if modules[0].path:
        raise _refusal(files, f"keeps its Transformer in the folder {modules[0].path}")
    file = next(filter(files.has, _TRANSFORMER_SETTINGS), _TRANSFORMER_SETTINGS[0])
    transformer = _settings(files, file, files.read(file, dict[str, Any]), _TransformerSettings)
    modes, include_prompt = _pooling(files, f"{modules[1].path}/{CONFIG}")
    return Recipe(
        modes,
        tuple(_step(files, module) for module in modules[2:]),
        model.prompts.get(model.default_prompt_name or "") or "",
        include_prompt,
        transformer.do_lower_case,
        transformer.max_seq_length,
        model.truncate_dim,
    )


def _pooling(files: EncoderFiles, file: str) -> tuple[tuple[str, ...], bool]:
    files.fetch(file)
    stated = files.read(file, dict[str, Any])
    switched = [mode for mode, switch in _POOLING_SWITCHES.items() if stated.pop(switch, False)]
    stated = {key: value for key, value in stated.items() if not key.endswith("embedding_dimension")}
    pooling = _settings(files, file, stated, _PoolingSettings)
    modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    if unknown := [mode for mode in modes if mode not in _POOLING_SWITCHES]:
        raise _refusal(files, f"has the pooling mode {unknown[0]}")
    return tuple(modes or switched or ["mean"]), pooling.include_prompt


def _step(files: EncoderFiles, module: _Module) -> Dense | Normalize:
    file = f"{module.path}/{CONFIG}"
    stated = files.read(file, dict[str, Any])
    if module.kind == "Normalize":
        return _settings(files, file, stated, Normalize)
    weights = files.fetch(f"{module.path}/{WEIGHTS}")
    dense = _settings(files, file, stated, DenseSettings)
    if not dense.activation_function.startswith("torch.nn.") or dense.activation not in _ACTIVATIONS:
        raise _refusal(files, f"has the activation {dense.activation_function}")
    return Dense(dense, weights)


def _settings(files: EncoderFiles, file: str, stated: Mapping[str, Any], kind: type[Stated]) -> Stated:
    for key, value in stated.items():
        if value and key not in kind.__struct_fields__ and value not in _NEUTRAL.get(key, ()):
            raise _refusal(files, f"sets {key} in {file}")
    try:
        return msgspec.convert(stated, kind)
    except msgspec.ValidationError as error:
        raise SetupError(f"{file} of {files.name} is not valid: {error}. Correct it.") from error


def _refusal(files: EncoderFiles, fault: str) -> SetupError:
    return SetupError(
        f"--embedding {files.name} {fault}, so peerd cannot run it. Use a plain encoder, or a model made of "
        "sentence-transformers' Transformer and Pooling, and then any Dense and Normalize."
    )
