"""Says what to use in place of a checkpoint that has no weights that peerd reads."""

from collections.abc import Collection

from peerd.protocol.errors import SetupError

_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


def other_format(name: str, files: Collection[str], original: str | None) -> SetupError | None:
    """None if `files` holds no weights of any known kind. `original` is the model that this one came from."""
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
