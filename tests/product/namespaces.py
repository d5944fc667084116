"""Machines on one switch, each a network namespace.

A namespace has no name, and lasts as long as a `cat` that reads from the test process. So nothing is left
behind however the tests end, and no command here runs in the host's own namespace.
"""

import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from bench.swarm import PeerProcess, clean_environment, program
from tests.product.harness import PATIENCE_SECONDS

_SEARCH_PATH = os.pathsep.join([os.environ.get("PATH", ""), "/usr/sbin", "/sbin"])
_TOOLS = {name: shutil.which(name, path=_SEARCH_PATH) for name in ("unshare", "nsenter", "ip", "nft")}
_RIGGED_PATH = os.pathsep.join(filter(None, [str(Path(__file__).with_name("rig")), os.getenv("PYTHONPATH")]))
# Anyone but root needs a user namespace to own the others.
_AS_USER = os.geteuid() != 0


class Namespace:
    def __init__(self, holder):
        self.pid = holder.pid
        user = ["--user", "--preserve-credentials"] if _AS_USER else []
        self.prefix = [_TOOLS["nsenter"], f"--target={holder.pid}", "--net", *user]

    def run(self, *command, stdin=""):
        command = [*self.prefix, *map(str, command)]
        return subprocess.run(command, input=stdin, capture_output=True, text=True, timeout=PATIENCE_SECONDS)

    def ip(self, *lines):
        self._configure(_TOOLS["ip"], "-batch", "-", lines=lines)

    def firewall(self, *rules):
        """Replaces the rules for arriving packets."""
        chain = ["table inet rig {", "chain input {", "type filter hook input priority 0", *rules, "}", "}"]
        self._configure(_TOOLS["nft"], "-f", "-", lines=["flush ruleset", *chain])

    def _configure(self, *command, lines):
        done = self.run(*command, stdin="\n".join(lines) + "\n")
        if done.returncode:
            raise OSError(done.stderr.strip())


class Lan:
    def __init__(self, stack, model, folder):
        self._stack = stack
        self._model = model
        self._folder = folder
        self._peers = 0
        self._switch = self._namespace([], ["--map-root-user"] if _AS_USER else [])
        self._switch.ip("link add name switch type bridge", "link set switch up")
        self._switch.firewall("ct state established accept")  # Fails early on a kernel that cannot filter.

    def _namespace(self, prefix, options):
        command = [*prefix, _TOOLS["unshare"], "--net", *options, "sh", "-c", "echo made; exec cat"]
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        holder = self._stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        if not holder.stdout.readline():
            raise OSError(holder.stderr.read().strip())
        return Namespace(holder)

    def machine(self, *addresses):
        """Its `eth0` is plugged into the switch."""
        machine = self._namespace(self._switch.prefix, [])
        port = f"port{machine.pid}"
        self._switch.ip(
            f"link add name {port} type veth peer name eth0 netns {machine.pid}",
            f"link set {port} master switch up",
        )
        machine.ip("link set lo up", "link set eth0 up", *(f"address add {a} dev eth0" for a in addresses))
        return machine

    def launch(self, machine, blocks, *options, follows=False, **variables):
        """A rigged peer with no options but those given. It does not wait for it to be ready."""
        self._peers += 1
        state_dir = self._folder / f"peer-{self._peers}"
        model = [] if follows else [str(self._model)]
        command = [*machine.prefix, program("peerd"), *model, "--blocks", blocks, "--threads", "1"]
        command += ["--state-dir", str(state_dir), "--stop-with-stdin", *options]
        peer = PeerProcess(command, state_dir, clean_environment() | {"PYTHONPATH": _RIGGED_PATH} | variables)
        self._stack.callback(lambda: peer.process.stdout.closed or peer.kill())
        return peer


@contextmanager
def open_lan(model, folder):
    if missing := [name for name, path in _TOOLS.items() if path is None]:
        pytest.skip(f"network namespaces need {', '.join(missing)} (util-linux, iproute2, nftables)")
    with ExitStack() as stack:
        try:
            lan = Lan(stack, model, folder)
        except OSError as error:
            pytest.skip(f"network namespaces with a firewall cannot be made here: {error}")
        yield lan
