"""Loads a span a few blocks at a time, so that little more than the result is ever in memory."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from peerd.engine.files.weights import Safetensors
from peerd.engine.torch.backend import TorchBackend
from peerd.engine.torch.narrow import Narrow
from peerd.engine.torch.numerics import NARROW_DTYPES, Numerics, is_out_of_memory
from peerd.engine.torch.structure import SplitModel
from peerd.engine.torch.tensors import Tensors
from peerd.engine.torch.tracing import stand_in
from peerd.engine.torch.trial import prove_splittable
from peerd.protocol.engine import OnProgress
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks

# transformers copies the tensors that it fuses, and keeps the originals until its call ends.
GROUP_BYTES = 256 << 20


def load(
    split: SplitModel,
    weights: Safetensors,
    blocks: Blocks,
    numerics: Numerics,
    threads: int,
    progress: OnProgress,
) -> TorchBackend:
    torch.set_num_threads(threads)
    try:
        foreign = torch.zeros((), dtype=numerics.dtype, device=numerics.device)
        model = _load_span(split, Tensors(weights), blocks, numerics, foreign, progress)
        with split.refusing():
            backend = TorchBackend(split, model, blocks, numerics)
            prove_splittable(backend, split, foreign)
            backend.offer_gradients()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise SetupError(
            f"{numerics.device} ran out of memory while loading blocks {blocks}. "
            "Hold fewer blocks, quantise them, or stop the other programs that use it."
        ) from error
    return backend


def _load_span(
    split: SplitModel,
    tensors: Tensors,
    blocks: Blocks,
    numerics: Numerics,
    foreign: torch.Tensor,
    progress: OnProgress,
) -> Any:
    destinations = {name: target for name in tensors if (target := split.destination(name))}
    owned = _owned_ends(split, blocks, set(destinations.values()))
    homes = {
        name: split.block_of(target)
        for name, target in destinations.items()
        if target in owned or split.block_of(target) in range(blocks.start, blocks.end)
    }
    sizes = {name: tensors.size(name) * numerics.dtype.itemsize for name in homes}
    done, total = 0, sum(sizes.values())

    def advance(values: int) -> None:
        nonlocal done
        done += values * numerics.dtype.itemsize
        progress("Loading weights", done, total)

    # Every span needs the stored buffers that lie outside the blocks.
    buffers = {
        name: tensors.read(name, numerics.dtype, lambda _: None)
        for name, target in destinations.items()
        if split.block_of(target) is None and target not in split.outer
    }
    model = None
    for group in _groups(blocks, homes, sizes):
        wanted = {*range(group.start, group.end), *([None] if model is None else [])}
        values = {name: _read(tensors, name, numerics, advance) for name in homes if homes[name] in wanted}
        part = load_part(split, values | buffers, group, owned if model is None else set(), foreign)
        del values
        model = part if model is None else model
        for index in range(group.start, group.end):
            block = model.get_submodule(split.stack)[index] = part.get_submodule(split.stack)[index]
            numerics.place_block(block)
    assert model is not None
    return model.to(numerics.device)


def _read(tensors: Tensors, name: str, numerics: Numerics, advance: Callable[[int], None]) -> torch.Tensor:
    if (
        numerics.device == "cpu"
        and tensors.is_matrix(name)
        and (stored := tensors.dtype(name)) in NARROW_DTYPES
    ):
        return Narrow(tensors.read(name, getattr(torch, stored), advance))
    return tensors.read(name, numerics.dtype, advance)


def stored_dtype(split: SplitModel, weights: Safetensors, block: int) -> str:
    """In which a block's largest tensor would be held."""
    tensors = Tensors(weights)
    names = [name for name in tensors if split.block_of(split.destination(name) or "") == block]
    return (
        stored
        if names and (stored := tensors.dtype(max(names, key=tensors.size))) in NARROW_DTYPES
        else "float32"
    )


def _owned_ends(split: SplitModel, blocks: Blocks, stored: set[str]) -> set[str]:
    """The span's parameters outside its blocks. One that is not stored brings those that it is tied to."""
    owned = split.embedding if blocks.start == 0 else set()
    owned = owned | (split.head if blocks.end == split.blocks else set())
    absent = {split.outer[name] for name in owned - stored}
    return owned | {name for name, parameter in split.outer.items() if parameter in absent}


def _groups(blocks: Blocks, homes: Mapping[str, int | None], sizes: Mapping[str, int]) -> Iterator[Blocks]:
    start, held = blocks.start, 0
    for index in range(blocks.start, blocks.end):
        size = sum(sizes[name] for name, home in homes.items() if home == index)
        if held and held + size > GROUP_BYTES:
            yield Blocks(start, index)
            start, held = index, 0
        held += size
    yield Blocks(start, blocks.end)


def load_part(
    split: SplitModel,
    values: dict[str, torch.Tensor],
    blocks: Blocks,
    owned: set[str],
    foreign: torch.Tensor,
) -> Any:
    """The family's model, holding only `blocks` and the `owned` parameters outside them."""
    config = copy.deepcopy(split.config)
    if len({split.outer[name] for name in owned}) == len(owned):
        config.tie_word_embeddings = False

    def hollow_out(model: nn.Module) -> None:
        for index, block in enumerate(model.get_submodule(split.stack).children()):
            if not blocks.start <= index < blocks.end:
                # Its modules stay, since the family's loop may read their attributes.
                for name in list(block.state_dict()):
                    stand_in(block, name, foreign)
        for name in split.outer.keys() - owned:
            stand_in(model, name, foreign)

    with split.refusing():
        model, report = _subclass(split.model_class, hollow_out).from_pretrained(
            None,
            config=config,
            state_dict=values,
            dtype=foreign.dtype,
            # Its loop takes only the chosen experts' weights, where the others would widen them all.
            experts_implementation="eager"
            if any(isinstance(each, Narrow) for each in values.values())
            else None,
            use_kernels=False,  # They are code from the Hub.
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    if wrong := sorted([*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])]):
        raise SetupError(
            f"The checkpoint has no tensor {wrong[0]} of the shape that its config.json describes. "
            "Use a complete copy of a decoder-only language model."
        )
    return model.requires_grad_(False)


def _subclass(base: Any, after_init: Callable[[nn.Module], None]) -> Any:
    def build(model: nn.Module, *arguments: Any, **options: Any) -> None:
        base.__init__(model, *arguments, **options)
        after_init(model)

    # transformers looks up a family's weight conversions and attention by its class's name and module.
    return type(base.__name__, (base,), {"__init__": build, "__module__": base.__module__})
