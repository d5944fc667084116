"""Keeps a span loaded in a child process, and starts another when that one dies."""

import threading
from contextlib import suppress

import structlog

from peerd.engine.llamacpp.child import Child, ChildDied
from peerd.engine.llamacpp.excerpt import Excerpt
from peerd.engine.llamacpp.messages import Done, Failed, Filled, Load, Loaded, Read, Request, Shared
from peerd.protocol import limits
from peerd.protocol.engine import EngineLost, OnProgress
from peerd.protocol.errors import SetupError

log = structlog.get_logger()

_LOADING = "Loading weights"


class Supervisor:
    """`ready` and `call` raise `EngineLost` once for each time that the sequences are lost."""

    def __init__(self, excerpt: Excerpt, load: Load, shape: tuple[int, int], progress: OnProgress) -> None:
        """`shape` is the width, and the vocabulary if the span has the head."""
        self._excerpt, self._load, self._shape = excerpt, load, shape
        self._starting = threading.Lock()
        self._noting_death = threading.Lock()
        self._child: Child | None = None  # once it has loaded
        self._last_loaded: Child | None = None  # the same, also after its death
        self._last_started: Child | None = None
        self._called: Child  # by `call`
        self._unreported: str | None = None
        self._closed = False
        with self._starting:
            self.loaded = self._start(progress)

    def ready(self) -> Shared:
        """Waits for a restart. The next `call` goes to the process that shares this memory."""
        self._report_loss()
        with self._starting:
            self._report_loss()
            self._called = self._child or self._restart()
        return self._called.shared

    def call(self, request: Request) -> Done:
        try:
            reply = self._called.call(request, limits.CHILD_SILENT_TICKS)
        except ChildDied as death:
            self._note_death(self._called)
            self._unreported = None
            raise EngineLost(str(death)) from None
        if isinstance(reply, Failed):
            raise EngineLost(reply.reason)
        assert isinstance(reply, Done)
        if reply.emptied:
            self._unreported = reply.emptied
        return reply

    def close(self) -> None:
        self._closed = True
        if self._last_started:
            self._last_started.close()

    def _report_loss(self) -> None:
        if reason := self._unreported:
            self._unreported = None
            raise EngineLost(reason)

    def _note_death(self, child: Child) -> None:
        """Its listener and a caller both notice a death, in either order."""
        with self._noting_death:
            if self._child is child:
                self._unreported, self._child = child.cause, None
                if not self._closed:
                    log.warning("starting llama.cpp again", reason=child.cause)

    def _after_exit(self, child: Child) -> None:
        with self._starting, suppress(EngineLost):
            if child is self._last_loaded:  # or one that cannot load would be started for ever
                self._note_death(child)
                self._restart()

    def _restart(self) -> Child:
        try:
            self._check_open()
            self._start(self._check_open)
        except (SetupError, OSError) as error:
            if not self._closed:
                log.error("llama.cpp did not start again; the next request will retry", reason=str(error))
            raise EngineLost(str(error)) from None
        assert self._last_started
        return self._last_started

    def _check_open(self, *_: object) -> None:
        if self._closed:
            raise SetupError("the span is closed")

    def _start(self, progress: OnProgress) -> Loaded:
        self._last_started = child = Child(*self._shape, self._after_exit)
        try:
            loaded = feed(child, self._excerpt, self._load, progress)
        except BaseException:
            child.close()
            raise
        self._child = self._last_loaded = child
        return loaded


def feed(child: Child, excerpt: Excerpt, load: Load, progress: OnProgress) -> Loaded:
    """The peer reads the weights, so that what llama.cpp gets is what was checked."""
    done = 0
    try:
        reply = child.call(load)
        while isinstance(reply, Read):
            data = excerpt.read(reply.offset, reply.size)
            child.shared.chunk[: len(data)] = data
            done = min(done + len(data), excerpt.size)
            progress(_LOADING, done, excerpt.size)
            reply = child.call(Filled(len(data)))
    except ChildDied as death:
        reply = Failed(str(death))
    if isinstance(reply, Failed):
        raise SetupError(f"Blocks {load.blocks} did not load: {reply.reason}.")
    assert isinstance(reply, Loaded)
    progress(_LOADING, excerpt.size, excerpt.size)
    return reply
