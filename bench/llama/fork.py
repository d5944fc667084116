"""Times another build of llama.cpp, such as ik_llama.cpp's, with its `llama-bench`.

That tool has one sequence, so several sessions need a `llama-batched-bench` beside it. Flash attention, and
run-time repacking if the build has it, are chosen for each job by measuring.
"""

import functools
import json
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench.llama.build import gguf
from bench.llama.run import WARM_UP_PROMPT, Job
from bench.report import note


def _output(*command: object) -> str:
    with tempfile.TemporaryDirectory() as folder:  # for the log that it leaves
        ended = subprocess.run(
            list(map(str, command)), capture_output=True, text=True, errors="replace", cwd=folder
        )
    if ended.returncode and "--help" not in command:
        raise RuntimeError(f"{command[0]} failed:\n{ended.stderr[-2000:]}")
    return ended.stdout + ended.stderr


class Fork:
    def __init__(self, llama_bench: Path) -> None:
        self._bench = llama_bench.absolute()
        self._batched = self._bench.with_name("llama-batched-bench")
        self._help = _output(self._bench, "--help")

    def can_run(self, job: Job) -> bool:
        return job.sessions == 1 or self._batched.exists()

    def best(self, job: Job) -> Callable[[], float]:
        """Tries one setting at a time."""
        run = functools.partial(self._alone if job.sessions == 1 else self._together, job)
        speeds = {(flash, False): run(flash, False) for flash in (True, False)}
        if "-rtr" in self._help:
            flash = speeds[True, False] > speeds[False, False]
            speeds[flash, True] = run(flash, True)
        flash, repack = max(speeds, key=speeds.__getitem__)
        figures = ", ".join(f"{speed:.1f}" for speed in speeds.values())
        note(f"the fork: {job}: flash attention {flash}, repacking {repack}, of {figures}")
        return functools.partial(run, flash, repack)

    def _alone(self, job: Job, flash: bool, repack: bool) -> float:
        if not job.tokens:
            test = ["-p", job.prompt, "-n", 0]
        elif "-gp" in self._help:
            test = ["-p", 0, "-n", 0, "-gp", f"{job.prompt},{job.tokens}"]
        else:
            test = ["-p", 0, "-n", job.tokens, "-d", job.prompt]
        settings = ["-t", job.threads, "-fa", int(flash), *(["-rtr", 1] if repack else [])]
        output = _output(
            self._bench, "-m", gguf(job.model, job.weights), *test, *settings, "-r", 1, "-o", "json"
        )
        return float(
            json.JSONDecoder().raw_decode(output, output.rindex("{", 0, output.index("avg_ts")))[0]["avg_ts"]
        )

    def _together(self, job: Job, flash: bool, repack: bool) -> float:
        test = ["-npp", f"{WARM_UP_PROMPT},{job.prompt}", "-ntg", job.tokens, "-npl", job.sessions, "-pps"]
        settings = ["-t", job.threads, "-fa", "on" if flash else "off", *(["-rtr"] if repack else [])]
        room = job.sessions * (job.prompt + job.tokens)
        output = _output(self._batched, "-m", gguf(job.model, job.weights), "-c", room, *test, *settings)
        header, *_, last = (
            [cell.strip() for cell in line.split("|")] for line in output.splitlines() if line.startswith("|")
        )
        return float(last[header.index("S_TG t/s")])
