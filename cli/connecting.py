"""Runs a command against a swarm, and ends it in order on Ctrl-C."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from peerd.cli.terminal import Interrupted

if TYPE_CHECKING:
    from peerd.client import Swarm

Result = TypeVar("Result")


def with_swarm(
    invites: list[str], use: Callable[["Swarm"], Awaitable[Result]], model: str | None = None
) -> Result:
    import trio

    from peerd.cli.signals import interruptible
    from peerd.client import connect

    async def run() -> Result:
        with interruptible():
            async with connect(invites, model=model) as swarm:
                return await use(swarm)
        raise Interrupted

    return trio.run(run)
