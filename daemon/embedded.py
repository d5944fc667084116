"""A peer inside a Python program."""

import dataclasses
import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any

import trio

from peerd.daemon.logs import make_logger, spool_for
from peerd.daemon.peer import Ready, serve_peer
from peerd.daemon.settings.peer_settings import load_settings
from peerd.network.loop import open_loop, wait_for
from peerd.protocol.errors import SetupError


class Peer:
    def __init__(self, ready: Ready, stopped: Future[None]) -> None:
        self.id = ready.id
        self.invite = ready.invite
        self.blocks = ready.blocks
        self.url = ready.url  # of the HTTP gateway, if `http` was given
        self._stopped = stopped

    async def wait_stopped(self) -> None:
        """Returns if the peer stops by itself or through `swarmctl stop` or `drain`."""
        await wait_for(self._stopped)


@asynccontextmanager
async def run_peer(model: str | os.PathLike[str], **options: Any) -> AsyncIterator[Peer]:
    """Serves for as long as the block lasts, under asyncio or trio. Raises `SetupError` if it cannot start.

    `options` are those of `peerd`, as in its config file. Without `state_dir`, nothing is kept.
    """
    given = {name: value for name, value in options.items() if value is not None}
    settings = load_settings({"model": model, "log_level": "warning"} | given, {})
    stopped: Future[None] = Future()

    async def serve(ready: Callable[[Ready], None]) -> None:
        try:
            log = make_logger(settings.log_level, settings.log_format, spool)
            await serve_peer(settings, lambda *_: None, log, ready, trio.Event())
        finally:
            stopped.set_result(None)

    with ExitStack() as stack:
        spool = stack.enter_context(spool_for(sys.stderr, settings.log_format))
        if settings.state_dir is None:
            try:
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="peerd-"))
            except OSError as error:
                raise SetupError(
                    f"cannot make a temporary state folder: {error}. Give a state_dir."
                ) from None
            settings = dataclasses.replace(settings, state_dir=Path(folder))
        async with open_loop() as loop, loop.running(serve) as ready:
            yield Peer(ready, stopped)
