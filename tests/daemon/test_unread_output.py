import json
import os
import subprocess
import sys
from contextlib import contextmanager, suppress

import pytest

from peerd.client import connect
from peerd.daemon.admin.commands import ask_peer
from peerd.protocol.errors import Unreachable
from tests.product.harness import GREEDY, PATIENCE_SECONDS, started, token_ids, wait_until


@contextmanager
def full_pipe(*, blocking=True):
    reading, writing = os.pipe()
    with open(reading) as reader, open(writing, "w") as writer:
        os.set_blocking(writing, False)
        with suppress(BlockingIOError):
            while True:
                os.write(writing, b"\n" * 512)
        os.set_blocking(writing, blocking)
        yield reader, writer


def invite_in(folder):
    with suppress(Unreachable):
        return ask_peer(folder, "invite", str)


async def test_a_peer_whose_output_nobody_reads_serves_and_stops_in_order(tiny_model, tmp_path):
    options = ["--state-dir", tmp_path, "--listen=127.0.0.1:0"]
    with full_pipe() as (_, pipe), started("peerd", tiny_model, *options, stdout=pipe, stderr=pipe) as peer:
        async with connect(wait_until(lambda: invite_in(tmp_path))) as client:
            assert len(await token_ids(client, "Once", max_new_tokens=2, **GREEDY)) == 2
        peer.terminate()
        assert peer.wait(PATIENCE_SECONDS) == 0


def test_a_failed_start_exits_though_nobody_reads_why(tmp_path):
    options = ["--state-dir", tmp_path, "--listen=127.0.0.1:0"]
    with full_pipe() as (_, pipe), started("peerd", tmp_path / "no-model", *options, stderr=pipe) as peer:
        assert peer.wait(PATIENCE_SECONDS) == 1


_CHATTER = """
import sys
from peerd.daemon.logs import make_logger, spool_for
with spool_for(sys.stderr, "json") as spool:
    log = make_logger("error", "json", spool)
    for number in range(2000):
        log.error("line", number=number, padding="x" * 1000)
    print("done", flush=True)
    input()
"""


@pytest.mark.parametrize("blocking", [True, False])
def test_a_late_reader_gets_whole_lines_and_the_number_dropped(blocking):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        full_pipe(blocking=blocking) as (reader, pipe),
        subprocess.Popen([sys.executable, "-c", _CHATTER], stderr=pipe, **pipes) as writer,
    ):
        assert writer.stdout.readline() == b"done\n"
        events, numbers = (json.loads(line) for line in reader if line.strip()), []
        while (event := next(events))["event"] == "line":
            numbers.append(event["number"])
        writer.communicate(b"\n")
    assert numbers == list(range(len(numbers)))
    assert (event["event"], event["lines"]) == ("log lines dropped", 2000 - len(numbers))
