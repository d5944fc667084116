"""A peer inside a Python program."""

import os
import sys
import tempfile
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import ExitStack, asynccontextmanager
from typing import Any

import anyio.to_thread
import trio

from peerd.daemon.logs import make_logger, spool_for
from peerd.daemon.peer import Ready, serve_peer
from peerd.daemon.recalling import plan_start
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
async def run_peer(model: str | os.PathLike[str] | None = None, **options: Any) -> AsyncIterator[Peer]:
    """Serves for as long as the block lasts, under asyncio or trio. Raises `SetupError` if it cannot start.

    `options` are those of `peerd`, as in its config file. With `join` and no model, the peer follows the
    swarm. With neither, it comes back as it last ran in `state_dir`; without that, nothing is kept.
    """
    given = {name: value for name, value in ({"model": model} | options).items() if value is not None}
    stopped: Future[None] = Future()

    async def serve(ready: Callable[[Ready], None]) -> None:
        try:
            await serve_peer(settings, lambda *_: None, log, ready, trio.Event())
        finally:
            stopped.set_result(None)

    with ExitStack() as stack:
        if "state_dir" not in given:
            try:
                given["state_dir"] = stack.enter_context(tempfile.TemporaryDirectory(prefix="peerd-"))
            except OSError as error:
                raise SetupError(
                    f"cannot make a temporary state folder: {error}. Give a state_dir."
                ) from None
        start = plan_start(given, {})
        settings = start.settings
        spool = stack.enter_context(spool_for(sys.stderr, settings.log_format))
        level = settings.log_level if "log_level" in start.options else "warning"
        log = make_logger(level, settings.log_format, spool)
        start.log_recalled(log)
        async with open_loop() as loop, loop.running(serve) as ready:
            await anyio.to_thread.run_sync(start.remember, log)
            yield Peer(ready, stopped)
