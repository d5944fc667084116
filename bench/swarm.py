"""Real `peerd` processes on loopback, for the benchmarks and the tests."""

import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from peerd.protocol.membership.invite import parse_invite

_READY_SECONDS = 600


def program(name: str) -> str:
    return str(Path(sys.executable).with_name(name))


def clean_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith("PEERD_")}


class PeerProcess:
    def __init__(self, command: list[str], state_dir: Path, environment: Mapping[str, str]) -> None:
        self.command = command
        self.state_dir = state_dir
        self.invite = ""
        self.id = ""
        self._environment = environment
        self._log = state_dir.with_suffix(".log")
        self.launch()

    def launch(self) -> None:
        """Also starts a dead peer again, with the same state folder."""
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                self.command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=self._environment
            )

    def wait_ready(self) -> "PeerProcess":
        assert self.process.stdout is not None
        readable, _, _ = select.select([self.process.stdout], [], [], _READY_SECONDS)
        line = self.process.stdout.readline().decode() if readable else ""
        if not line.startswith("ready "):
            raise RuntimeError(f"the peer did not become ready:\n{self.log}")
        self.invite = line.split()[1]
        self.id = parse_invite(self.invite).contact.peer
        return self

    @property
    def log(self) -> str:
        return self._log.read_text()

    @property
    def url(self) -> str:
        """Of its latest gateway. Empty until it has logged one."""
        return ["", *re.findall(r"http://127\.0\.0\.1:\d+", self.log)][-1]

    def freeze(self) -> None:
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self.process.kill()
        self.process.communicate()


class LocalSwarm:
    def __init__(self, model: str, folder: Path, peerd: str) -> None:
        self.model = model
        self._peerd = peerd
        self.peers: list[PeerProcess] = []
        self._folder = folder

    @property
    def invite(self) -> str:
        return self.peers[0].invite

    def launch(
        self,
        blocks: str,
        *options: str,
        environment: Mapping[str, str] | None = None,
        model: str | Path | None = None,
    ) -> PeerProcess:
        """Joins through the first peer that still runs. It does not wait for the new one to be ready.

        An empty `model` makes a follower.
        """
        state_dir = self._folder / f"peer-{len(self.peers)}"
        command = [
            self._peerd,
            *filter(None, [self.model if model is None else str(model)]),
            "--blocks",
            blocks,
            "--state-dir",
            str(state_dir),
        ]
        command += ["--stop-with-stdin", *options]
        if "--listen" not in options:
            command += ["--listen", "127.0.0.1:0"]
        if running := [peer for peer in self.peers if peer.invite and peer.process.poll() is None]:
            command += ["--join", running[0].invite]
        self.peers.append(PeerProcess(command, state_dir, clean_environment() | dict(environment or {})))
        return self.peers[-1]

    def start(self, *spans: str, options: tuple[str, ...] = ()) -> list[PeerProcess]:
        """One peer for each span, side by side once there is an invite."""
        first = [] if self.peers else [self.launch(spans[0], *options).wait_ready()]
        others = [self.launch(span, *options) for span in spans[len(first) :]]
        return first + [peer.wait_ready() for peer in others]

    def peer(self, peer_id: str) -> PeerProcess:
        return next(peer for peer in self.peers if peer.id == peer_id)


@contextmanager
def local_swarm(model: str | Path, peerd: str = program("peerd")) -> Iterator[LocalSwarm]:
    with tempfile.TemporaryDirectory(prefix="peerd-") as folder:
        swarm = LocalSwarm(str(model), Path(folder), peerd)
        try:
            yield swarm
        finally:
            for peer in swarm.peers:
                if not (peer.process.stdout and peer.process.stdout.closed):
                    peer.kill()
