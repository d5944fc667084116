"""The process in which llama.cpp runs, because it aborts on what it dislikes."""

import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections import deque
from contextlib import suppress
from typing import IO

from peerd.engine.llamacpp.messages import YOUR_TURN, Message, Shared
from peerd.protocol import limits

_MODULE = "peerd.engine.llamacpp.inside.main"
_ENVIRONMENT = {
    "GGML_NO_BACKTRACE": "1",  # or an abort would start a debugger
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # huge pages for the weights
    "GOMP_SPINCOUNT": "2000",  # idle threads soon leave the cores to the peer's loop
    "OPENBLAS_NUM_THREADS": "1",
}
_LAST_LINES = 3
# A busy child beats once a tick. Only while it starts may a library keep it from that for long.
_STALL_BEATS = round(limits.ENGINE_STALL_SECONDS / limits.TICK_SECONDS)


class ChildDied(Exception):
    """With how, and its last words."""


class Child:
    def __init__(self, width: int = 0, vocabulary: int = 0) -> None:
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(limits.TICK_SECONDS)
        with theirs, _nameless_file() as file:
            file.truncate(Shared.size(width, vocabulary))
            self.shared = Shared(mmap.mmap(file.fileno(), 0), width, vocabulary)
            files = theirs.fileno(), file.fileno()
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", _MODULE, *map(str, (*files, width, vocabulary))],
                stdin=subprocess.PIPE,  # it leaves when this closes
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=files,
                env=os.environ | _ENVIRONMENT,
                # Ctrl-C is the peer's to handle. And the system ends an orphaned group that is frozen.
                process_group=0,
            )
        self._words: deque[str] = deque(maxlen=_LAST_LINES)
        self._killed_for: str | None = None
        self._exited = threading.Event()
        threading.Thread(target=self._listen, name="peerd llama.cpp", daemon=True).start()

    def call(self, request: Message, silent_ticks: int = _STALL_BEATS) -> Message:
        """Counts its own ticks, so that a pause of the whole machine blames nobody."""
        self.shared.write(request)
        silent = beats = 0
        with suppress(OSError):
            self._socket.send(YOUR_TURN)
            while silent < silent_ticks and beats < _STALL_BEATS:
                try:
                    heard = self._socket.recv(64)
                except TimeoutError:
                    silent += 1
                    continue
                if YOUR_TURN in heard:
                    return self.shared.read()
                if not heard:
                    break
                silent, beats = 0, beats + 1
            else:
                self._killed_for = "stopped answering" if silent >= silent_ticks else "stopped advancing"
        self._exited.wait(limits.TICK_SECONDS)  # for its own reason
        self.close()
        raise ChildDied(self.cause)

    def wait(self) -> None:
        self._exited.wait()

    @property
    def is_dead(self) -> bool:
        return self._exited.is_set() or self._killed_for is not None

    @property
    def cause(self) -> str:
        """Of its death."""
        code = self._process.returncode
        if self._killed_for or code is None:
            return f"llama.cpp {self._killed_for or 'is ending'}"
        if code == -signal.SIGKILL:
            return "llama.cpp was killed, perhaps for want of memory"
        how = f"died of {signal.Signals(-code).name}" if code < 0 else f"left with status {code}"
        return f"llama.cpp {how}" + "".join(f"; {line}" for line in self._words)

    def close(self) -> None:
        self._process.kill()
        self._exited.wait(limits.ENDING_GRACE_SECONDS)  # a stuck driver can hold it for ever

    def _listen(self) -> None:
        with self._process as process:
            for line in process.stdout or ():
                self._words.append(line.decode(errors="replace").strip()[-200:])
        self._exited.set()


def _nameless_file() -> IO[bytes]:
    """Linux would keep writing a temporary file back to its disk."""
    if sys.platform == "linux":
        return open(os.memfd_create("peerd"), "r+b")
    return tempfile.TemporaryFile()
