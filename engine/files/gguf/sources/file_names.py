"""What the names of GGUF files say: which are parts of one model, and in which quantisation."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from peerd.protocol import limits
from peerd.protocol.errors import SetupError

# How the quantisations that we run begin, in the order of choice. llama.cpp and Ollama choose the first.
_USUAL = (
    *("Q4_K_M", "Q4_K_S", "Q4_K", "MXFP4", "Q4", "IQ4", "Q5_K_M", "Q5", "Q6", "Q8"),
    *("Q3_K_M", "Q3", "BF16", "F16", "F", "Q2"),
)
_GUESSING_HEADS = ("mtp-", "eagle3-", "dflash-", "dspark-")

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_QUANTIZATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[0-9](?:_[A-Z0-9]{1,3}\b|_[A-Z0-9]{1,3}(?=_))+|B?FP?16|FP?32|MXFP4)"
)


class Model(NamedTuple):
    stem: str  # its path, without the number of a part or the extension
    files: tuple[str, ...]

    @property
    def quantization(self) -> str | None:
        found: list[str] = _QUANTIZATION.findall(self.stem.upper())
        return found[-1] if found else None

    @property
    def is_helper(self) -> bool:
        """A projector, a head for guessing, or the statistics that a quantisation was made with."""
        name = self.stem.rpartition("/")[2].lower()
        return (
            "mmproj" in name
            or name.startswith(_GUESSING_HEADS)
            or ("imatrix" in name and not self.quantization)
        )


def has_gguf_suffix(file: str) -> bool:
    return file.lower().endswith(".gguf")


def parts_of(file: str) -> tuple[str, ...]:
    if not (part := _PART.fullmatch(file)):
        return (file,)
    if not 0 < int(part[2]) <= int(part[3]) <= limits.GGUF_PARTS:
        raise SetupError(
            f"{file} is named as part {int(part[2])} of {int(part[3])}, and a model has from 1 to "
            f"{limits.GGUF_PARTS} parts. Check the name, or join the parts with `llama-gguf-split --merge`."
        )
    return tuple(f"{part[1]}-{number:05}-of-{part[3]}{part[4]}" for number in range(1, int(part[3]) + 1))


def models_among(files: Iterable[str], where: str) -> list[Model]:
    """At least one, though it may lack parts. Of one stem, that in the fewest parts stands for all."""
    models: dict[str, Model] = {}
    for file in sorted(filter(has_gguf_suffix, files)):
        model = Model(file[: -len(".gguf")], (file,))
        if part := _PART.fullmatch(file):
            with suppress(SetupError):  # A misnamed file is refused only if it is chosen.
                model = Model(part[1], parts_of(file))
        models[model.stem] = min(models.get(model.stem, model), model, key=lambda each: len(each.files))
    if whole := [model for model in models.values() if not model.is_helper]:
        return whole
    if not models:
        raise SetupError(f"{where} has no GGUF file. Name a repository that has, or leave the `:` part out.")
    raise SetupError(
        f"{where} has no model, only {next(iter(models.values())).files[0]}, which is a projector or "
        "another of a model's helpers. Give the model's own file."
    )


def matching(models: Sequence[Model], choice: str) -> list[Model]:
    """Those that the closest reading of `choice` fits: a quantisation, a file, or words of a file's name."""
    word = choice.upper()
    within = re.compile(rf"(?<![A-Z0-9]){re.escape(word)}(?!\w)")
    readings = (
        [model for model in models if word in map(str.upper, model.files)],
        [model for model in models if word == model.quantization],
        [model for model in models if any(file.upper().endswith(f"/{word}") for file in model.files)],
        [model for model in models if within.search(model.stem.upper())],
    )
    return next(filter(None, readings), [])


def usual(models: Sequence[Model]) -> Model:
    def rank(model: Model) -> tuple[int, int]:
        name = (model.quantization or "").removeprefix("UD-")
        return [*map(name.startswith, _USUAL), True].index(True), len(model.stem)

    return min(models, key=rank)


def shortest_choice(model: Model, models: Sequence[Model]) -> str:
    """What to type to get it."""
    short = model.quantization
    return short if short and matching(models, short) == [model] else model.files[0]
