"""Loads off the loop what a peer needs besides its blocks: the model's description, draft and encoder."""

import dataclasses
import importlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeVar

import trio
from humanfriendly import format_size
from structlog.typing import FilteringBoundLogger

from peerd.daemon.settings.peer_settings import Settings
from peerd.daemon.settings.values import at_revision
from peerd.daemon.weights.taking import SwarmMembers
from peerd.engine.chat.model_text import load_text
from peerd.engine.choice import EngineOptions, can_quantize, choose_path, whole_only
from peerd.engine.engines import footprint, load_engine
from peerd.engine.files.checkpoint import Checkpoint, open_checkpoint
from peerd.engine.files.shared.opening import is_hub_name_of, open_shared
from peerd.engine.hardware.devices import choose_devices
from peerd.engine.hardware.resources import usable_cores, usable_memory
from peerd.protocol.engine import Engine, OnProgress, Text
from peerd.protocol.errors import SetupError
from peerd.protocol.model import Blocks, Manifest

if TYPE_CHECKING:
    from peerd.engine.embedding.encoder import Encoder

Result = TypeVar("Result")

_SHARE_OF_FREE_MEMORY = 0.8
_DRAFT_CACHE_TOKENS = 16384
_TOKENIZER_PROBE = "The 3 naïve foxes didn't jump.\n\tdef f(x): return x**2  # 你好, мир 🙂"


class LoadedDraft(NamedTuple):
    engine: Engine
    cache_bytes: int
    memory: int  # weights and cache


@asynccontextmanager
async def closing_off_loop() -> AsyncIterator[ExitStack]:
    """For what may wait as it closes: an engine for its process, the disk's records for their lock."""
    engines = ExitStack()
    try:
        yield engines
    finally:
        with trio.CancelScope(shield=True):
            await trio.to_thread.run_sync(engines.close)


@contextmanager
def closed_unless_awaited(owner: ExitStack) -> Iterator[ExitStack]:
    """On a loading thread. A load closes its own engines if it fails, or has outlived `owner`."""
    engines = owner.enter_context(ExitStack())
    try:
        yield engines
        trio.from_thread.check_cancelled()
    except BaseException:
        engines.close()
        raise


@dataclass(frozen=True)
class Loader:
    settings: Settings
    progress: OnProgress
    log: FilteringBoundLogger
    members: SwarmMembers

    async def off_loop(self, work: Callable[[OnProgress], Result]) -> Result:
        """A cancelled load is not waited for: it gives up at its next report of progress."""

        def report(label: str, done: int, total: int) -> None:
            trio.from_thread.check_cancelled()
            self.progress(label, done, total)

        return await trio.to_thread.run_sync(work, report, abandon_on_cancel=True)

    async def checkpoint(self, expected: Manifest | None) -> Checkpoint:
        def load(report: OnProgress) -> Checkpoint:
            if expected and is_hub_name_of(self._model, expected):
                return open_shared(expected, self.members, report, self._vet)
            return open_checkpoint(self._model, expected=expected, progress=report, vet=self._vet)

        checkpoint = await self.off_loop(load)
        self.check_blocks(checkpoint)
        return checkpoint

    async def checkpoint_of(self, manifest: Manifest) -> Checkpoint:
        """One of the swarm's models, which this peer's owner did not name."""
        return await self.off_loop(lambda report: open_shared(manifest, self.members, report))

    def for_model(self, model: str) -> "Loader":
        """Without the settings that belong to the model that the peer started with."""
        blocks: Literal["auto"] | None = None if self.settings.blocks is None else "auto"
        settings = dataclasses.replace(self.settings, model=model, revision=None, blocks=blocks, adapter=())
        return dataclasses.replace(self, settings=settings)

    @property
    def _model(self) -> str:
        return at_revision(self.settings.model, self.settings.revision)

    def _vet(self, outline: Checkpoint) -> None:
        settings = self.settings
        self.check_blocks(outline)
        if settings.blocks is not None:
            quantize = "none" if settings.quantize == "auto" else settings.quantize
            options = EngineOptions(self.threads, settings.engine, quantize, settings.cache_dtype)
            for device in choose_devices(settings.device, outline, options):
                self._check_engine(outline, dataclasses.replace(options, device=device.name))

    def _check_engine(self, outline: Checkpoint, options: EngineOptions) -> None:
        choose_path(outline, options)
        blocks, whole = self.settings.blocks, Blocks(0, outline.info.blocks)
        if blocks not in ("auto", whole) and (reason := whole_only(outline, options)):
            raise SetupError(
                f"--blocks cannot be {blocks}, since {self._model} runs only whole: {reason}. "
                "Leave out --blocks."
            )

    def check_blocks(self, checkpoint: Checkpoint) -> None:
        blocks, whole = self.settings.blocks, Blocks(0, checkpoint.info.blocks)
        if isinstance(blocks, Blocks) and not whole.covers(blocks):
            raise SetupError(
                f"--blocks cannot be {blocks}: {self._model or checkpoint.info.manifest.name} has "
                f"{whole.end} blocks. Choose within {whole}."
            )

    def max_length(self, checkpoint: Checkpoint) -> int:
        return min(self.settings.max_length or checkpoint.info.context, checkpoint.info.context)

    @property
    def threads(self) -> int:
        return self.settings.threads or usable_cores()

    @cached_property
    def memory(self) -> int:
        """Taken once, before anything is loaded."""
        return self.settings.memory or int(usable_memory().available * _SHARE_OF_FREE_MEMORY)

    async def import_encoder(self) -> None:
        """Importing torch holds the GIL for long, so this comes before the peer owes anyone a heartbeat."""
        await self.off_loop(lambda _: importlib.import_module("peerd.engine.embedding.encoder"))

    async def encoder(self, model: str, spent: int) -> "Encoder":
        """`spent` is the RAM that the draft took."""

        def admit(memory: int) -> None:
            if memory > (free := self.memory - spent):
                raise SetupError(
                    f"--embedding {model} needs {format_size(memory)}, and this peer may use "
                    f"{format_size(free)}{' beside its draft' if spent else ''}. "
                    "Use a smaller model, or raise --memory."
                )
            sizes = {"memory": format_size(memory), "left_for_blocks": format_size(free - memory)}
            self.log.info("loading the embedding model", model=model, **sizes)

        def load(report: OnProgress) -> "Encoder":
            from peerd.engine.embedding.encoder import load_encoder

            return load_encoder(model, self.threads, report, admit)

        return await self.off_loop(load)

    async def draft(self, model: str, text: Text, max_length: int, owner: ExitStack) -> LoadedDraft:
        def load(report: OnProgress) -> LoadedDraft:
            with closed_unless_awaited(owner) as engines:
                return self._load_draft(model, text, max_length, report, engines)

        return await self.off_loop(load)

    def _load_draft(
        self, model: str, text: Text, max_length: int, report: OnProgress, engines: ExitStack
    ) -> LoadedDraft:
        checkpoint = open_checkpoint(model, progress=report)
        if load_text(checkpoint).encode(_TOKENIZER_PROBE, first=False) != text.encode(
            _TOKENIZER_PROBE, first=False
        ):
            raise SetupError(
                f"--draft {model} has another tokenizer than {self.settings.model or 'the model'}, so its "
                "guesses would never be right. Use a small model of the same family."
            )
        options = EngineOptions(self.threads)
        if can_quantize(checkpoint):
            options = dataclasses.replace(options, quantize="int8")  # a guess needs speed, not exactness
        blocks, sizes = Blocks(0, checkpoint.info.blocks), footprint(checkpoint, options)
        cache = sizes.cache.size(blocks.count, min(max_length, _DRAFT_CACHE_TOKENS))
        if (memory := sizes.weights(blocks) + cache) > self.memory:
            raise SetupError(
                f"--draft {model} needs {format_size(memory)}, and this peer may use "
                f"{format_size(self.memory)}. Use a smaller draft, or raise --memory."
            )
        left = format_size(self.memory - memory)
        self.log.info("loading the draft", model=model, memory=format_size(memory), left_for_blocks=left)
        checkpoint.prefetch(blocks, report)
        engine = load_engine(checkpoint, blocks, options, report, cache_bytes=cache)
        engines.callback(engine.close)
        if not engine.info.rewinds:
            raise SetupError(f"--draft {model} cannot take back a wrong guess. Use a plain transformer.")
        return LoadedDraft(engine, cache, memory)


def fetch_model(model: str, progress: OnProgress) -> int:
    """Downloads all of a model's weights, for peers on one machine to share. Returns its number of blocks."""
    checkpoint = open_checkpoint(model, progress=progress)
    checkpoint.fetch_weights(progress)
    return checkpoint.info.blocks
