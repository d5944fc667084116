"""Starts a peer under a host's restrictions, which a shell script sets up around it."""

import os
import subprocess
from contextlib import contextmanager

import pytest

from bench.swarm import PeerProcess, clean_environment, program


def with_own_mounts():
    """The start of a command whose mounts nobody else sees, and end with it."""
    prefix = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
    if subprocess.run(["env", *prefix, "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces cannot be made here")
    return prefix


def peer_command(model, state_dir, *options):
    return [program("peerd"), str(model), f"--state-dir={state_dir}", "--listen=127.0.0.1:0", *options]


@contextmanager
def peer_after(script, model, state_dir, *options, prefix=()):
    command = [*prefix, "sh", "-ec", f'{script}\nexec "$@"', "sh", *peer_command(model, state_dir, *options)]
    peer = PeerProcess(command, state_dir, clean_environment())
    try:
        yield peer.wait_ready()
    finally:
        peer.kill()
