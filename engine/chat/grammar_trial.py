"""Tries grammars in a child process first, because nothing can interrupt a compilation in this one."""

import json
import math
import selectors
import signal
import subprocess
import sys
from contextlib import suppress
from typing import NamedTuple

from peerd.engine.chat import compiler_process
from peerd.protocol import limits
from peerd.protocol.engine import Check

COMPILER_STACK_BYTES = 256 * 2**20  # only reserved; a grammar within GRAMMAR_BYTES touches far less
_CHECK_SECONDS = 0.05


class Verdict(NamedTuple):
    problems: list[str]
    seconds: float  # of processor time
    finished: bool = True


class Trial:
    """Gives each grammar `seconds`. Its process starts with the first one, and is gone after `close`."""

    def __init__(self, vocabulary: int, seconds: float, check: Check) -> None:
        self.seconds = seconds
        self.spent = 0.0
        self._settings = json.dumps([seconds, limits.GRAMMAR_SYMBOLS, vocabulary, COMPILER_STACK_BYTES])
        self._check = check
        self._child: subprocess.Popen[bytes] | None = None

    def judge(self, grammar: str) -> Verdict:
        self._check()
        child = self._child = self._child or subprocess.Popen(
            [sys.executable, "-P", compiler_process.__file__, self._settings],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # a panic would quote the schema
            start_new_session=True,  # Ctrl-C is for the peer, which lets its requests finish
        )
        assert child.stdin is not None and child.stdout is not None
        child.stdin.write(json.dumps(grammar).encode() + b"\n")
        child.stdin.flush()
        with selectors.DefaultSelector() as output:
            output.register(child.stdout, selectors.EVENT_READ)
            while not output.select(_CHECK_SECONDS):
                self._check()
        line = child.stdout.readline()
        verdict = Verdict(*json.loads(line)) if line else self._verdict_on_exit(child.wait())
        self.spent += min(verdict.seconds, self.seconds)
        return verdict

    def close(self) -> None:
        if child := self._child:
            self._child = None
            with suppress(BrokenPipeError), child:
                child.kill()

    def _verdict_on_exit(self, status: int) -> Verdict:
        self.close()
        if status == -signal.SIGPROF:
            return Verdict([], self.seconds, finished=False)
        if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT):  # out of stack or memory
            return Verdict([], math.inf, finished=False)
        raise RuntimeError(f"the process that tries schemas ended with status {status}")
