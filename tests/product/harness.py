"""Runs the commands as a user does, and steers rigged peers."""

import json
import os
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from bench.swarm import program
from peerd.daemon.admin.commands import ask_peer
from peerd.protocol.doctor.status import Status

PATIENCE_SECONDS = 90
GREEDY = {"temperature": 0, "ignore_eos": True}


def run(name, *arguments, stdin=b"", environment=None):
    command = [program(name), *map(str, arguments)]
    result = subprocess.run(
        command,
        input=stdin,
        capture_output=True,
        env=os.environ | (environment or {}),
        timeout=PATIENCE_SECONDS,
    )
    result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
    assert "Traceback" not in result.stderr, result.stderr
    return result


def swarmctl(*arguments, **options):
    return run("swarmctl", *arguments, **options)


@contextmanager
def started(name, *arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([program(name), *map(str, arguments)], text=True, **pipes | options) as process:
        try:
            yield process
        finally:
            process.kill()


def events_of(output):
    return [json.loads(line) for line in output.splitlines()]


def read_until(process, kind):
    for line in process.stdout:
        if (event := json.loads(line))["type"] == kind:
            return event
    raise AssertionError(f"no {kind} event came")


def wait_until(condition):
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not (value := condition()):
        assert time.monotonic() < give_up, "the condition never came true"
        time.sleep(0.02)
    return value


def processes_using(temporary):
    """Finds orphans too, by the variable that they inherited."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TMPDIR") == str(temporary):
                found.append(process)
    return found


def status_at(peer):
    return ask_peer(peer.state_dir, "status", Status)


def is_idle(peer):
    """Whether the swarm, as `peer` sees it, holds nothing for any session."""
    return not any(each.legs or each.sessions or each.cache_reserved_bytes for each in status_at(peer).peers)


async def token_ids(client, prompt, **options):
    async with client.generate(prompt, **options) as stream:
        return [token.id async for token in stream]


def launch_rigged(swarm, blocks, *options, **variables):
    path = [str(Path(__file__).with_name("rig")), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(path)} | variables
    return swarm.launch(blocks, "--threads", "1", *options, environment=environment)


def start_rigged(swarm, *spans, options=()):
    first = [] if swarm.peers else [launch_rigged(swarm, spans[0], *options).wait_ready()]
    others = [launch_rigged(swarm, span, *options) for span in spans[len(first) :]]
    return first + [peer.wait_ready() for peer in others]


def rig(peer, **orders):
    """`hold`: stop before the step that reaches this length, or for 0 before loading ends.
    `slow`: seconds for each token. `poison`: raise for a batch with this id. None takes an order back.
    """
    peer.state_dir.with_suffix(".held").unlink(missing_ok=True)
    for name, value in orders.items():
        file, draft = peer.state_dir.with_suffix(f".{name}"), peer.state_dir.with_suffix(".draft")
        if value is None:
            file.unlink(missing_ok=True)
        else:
            draft.write_text(str(value))
            draft.replace(file)


@contextmanager
def rigged(peer, **orders):
    rig(peer, **orders)
    try:
        yield
    finally:
        rig(peer, **dict.fromkeys(orders))


def wait_held(peer):
    """After this, the stream is certain to be under way, and cannot end until the peer is let go."""
    wait_until(peer.state_dir.with_suffix(".held").exists)


def replace_held(doomed, spare):
    """Kills `doomed` in the middle of a stream, once `spare`, held in its loading, serves."""
    wait_held(doomed)
    rig(spare, hold=None)
    spare.wait_ready()
    doomed.kill()
