"""Keeps a span loaded in a child process, and starts another when that one dies."""

import threading
from typing import NoReturn

import structlog

from peerd.engine.llamacpp.child import Child, ChildDied
from peerd.engine.llamacpp.excerpt import Excerpt
from peerd.engine.llamacpp.messages import Done, Failed, Filled, Load, Loaded, Read, Request, Shared
from peerd.protocol import limits
from peerd.protocol.engine import EngineLost, OnProgress
from peerd.protocol.errors import SetupError

log = structlog.get_logger()

_LOADING = "Loading weights"
_CLOSED = "the span is closed"
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1, 60  # between attempts to start again


class Supervisor:
    """`ready` and `call` raise `EngineLost` once for each time that the sequences are lost."""

    def __init__(self, excerpt: Excerpt, load: Load, shape: tuple[int, int], progress: OnProgress) -> None:
        """`shape` is the width, and the vocabulary if the span has the head."""
        self.outage: str | None = None  # why the last attempt to start again failed
        self._excerpt, self._load, self._shape = excerpt, load, shape
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._in_use: Child | None = None  # the one that holds the sequences
        self._emptied: str | None = None
        self.loaded = self._start(progress)
        threading.Thread(target=self._keep, name="peerd supervisor", daemon=True).start()

    def ready(self) -> Shared:
        """Waits for a restart. The next `call` goes to the process that shares this memory."""
        if self._in_use and (reason := self._in_use.cause if self._in_use.is_dead else self._emptied):
            self._lose(reason)
        if self._in_use is None:
            with self._changed:
                self._changed.wait_for(lambda: self.outage or not self._child.is_dead)
                if self.outage:
                    self._lose(self.outage)
                self._in_use = self._child
        return self._in_use.shared

    def call(self, request: Request) -> Done:
        assert self._in_use is not None
        try:
            reply = self._in_use.call(request, limits.CHILD_SILENT_TICKS)
        except ChildDied as death:
            reply = Failed(str(death))
        if isinstance(reply, Failed):
            self._lose(reply.reason)
        assert isinstance(reply, Done)
        self._emptied = reply.emptied
        return reply

    def close(self) -> None:
        self._closed.set()
        self._note_outage(_CLOSED)
        self._last_started.close()

    def _lose(self, reason: str) -> NoReturn:
        self._in_use = self._emptied = None
        raise EngineLost(reason)

    def _keep(self) -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            self._child.wait()
            if self._closed.is_set():
                return
            log.warning("starting llama.cpp again", reason=self.outage or self._child.cause)
            try:
                self._start(self._check_open)
                pause = _FIRST_PAUSE_SECONDS
            except (SetupError, OSError) as error:
                self._note_outage(str(error))
                self._closed.wait(pause)
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _check_open(self, *_: object) -> None:
        if self._closed.is_set():
            raise SetupError(_CLOSED)

    def _note_outage(self, reason: str | None) -> None:
        with self._changed:
            self.outage = _CLOSED if self._closed.is_set() else reason
            self._changed.notify_all()

    def _start(self, progress: OnProgress) -> Loaded:
        self._last_started = child = Child(*self._shape)
        try:
            loaded = feed(child, self._excerpt, self._load, progress)
        except BaseException:
            child.close()
            raise
        self._child = child
        self._note_outage(None)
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
