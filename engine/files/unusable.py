"""Says what to use in place of a checkpoint that has no weights that peerd reads."""

from collections.abc import Collection

from peerd.protocol.errors import SetupError

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def gguf_refusal(name: str, original: str | None = None) -> SetupError:
    return SetupError(
        f"{name} is in the GGUF format, which peerd does not load. Use the safetensors model that it was "
        f"made from, {original or 'which its model card names as the base model'}, and add "
        "`--quantize int8` or `--quantize int4` to save memory."
    )


def other_format(name: str, files: Collection[str], original: str | None) -> SetupError | None:
    """None if `files` holds no weights of any known kind. `original` is the model that this one came from."""
    if any(file.lower().endswith(".gguf") for file in files):
        return gguf_refusal(name, original)
    if "adapter_config.json" in files:
        return SetupError(f"{name} is an adapter, not a whole model. Use {original or 'its base model'}.")
    if any(file.startswith("model-") and file.endswith(".safetensors") for file in files):
        return SetupError(f"{name} has shards but no model.safetensors.index.json. Copy that file in too.")
    if pickles := sorted(file for file in files if file.endswith(_PICKLES)):
        return SetupError(
            f"{name} has only pickled weights ({pickles[0]}), which can run code, so peerd never loads them. "
            "Use a copy with safetensors weights. If you trust this one, transformers' `from_pretrained` and "
            "`save_pretrained` make such a copy."
        )
    return None
