"""Times llama.cpp with its own `llama-batched-bench`, in one process or over two RPC servers.

That tool neither samples nor detokenizes, which peerd's figures include. Each run first warms up on a
short prompt. Flash attention and OpenMP's spin count are chosen for each job by measuring,
and remembered for this machine.
"""

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace

from bench.llama.build import gguf, gpu_name, machine_folder, tool
from bench.proxy import HOST, delaying_proxy, free_port
from bench.report import note

WARM_UP_PROMPT = 16
_BRIEF_SPIN = 10000


@dataclass(frozen=True)
class Job:
    """With no `tokens` to decode, the figure is the speed of reading the prompt."""

    model: str
    weights: str
    threads: int
    prompt: int
    tokens: int
    sessions: int = 1
    servers: int = 0
    round_trip: float = 0.0
    device: str = "cpu"


@dataclass(frozen=True)
class Settings:
    flash_attention: bool = False
    spin_count: int | None = None  # None is OpenMP's default
    repack: bool = True  # without it, K-quants read prompts faster and decode more slowly

    @property
    def environment(self) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name != "GOMP_SPINCOUNT"}
        return inherited | ({} if self.spin_count is None else {"GOMP_SPINCOUNT": str(self.spin_count)})


@contextmanager
def _rpc_server(job: Job, settings: Settings) -> Iterator[int]:
    port = free_port()
    command = [str(tool("ggml-rpc-server", job.device)), "-H", HOST, "-p", str(port), "-t", str(job.threads)]
    command += ["-d", "CPU" if job.device == "cpu" else gpu_name(job.device)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(command, stdout=quiet, stderr=quiet, env=settings.environment) as server:
        try:
            while server.poll() is None:
                with socket.socket() as probe:
                    if probe.connect_ex((HOST, port)) == 0:
                        break
                time.sleep(0.01)
            else:
                raise RuntimeError(f"llama.cpp's RPC server exited with status {server.returncode}")
            yield port
        finally:
            server.kill()


def _command(job: Job, settings: Settings, ports: list[int]) -> list[str]:
    command = [str(tool("llama-batched-bench", job.device)), "-m", str(gguf(job.model, job.weights))]
    command += ["-fa", "on" if settings.flash_attention else "off", "--output-format", "jsonl"]
    command += ["-c", str(job.sessions * (job.prompt + job.tokens)), "-npl", str(job.sessions)]
    if job.sessions > 1 and "qwen3.5" not in job.model.lower():  # with which the tool fails if they share
        command += ["-pps"]  # the prompt is read once, and copied to each session's own cache
    if not settings.repack:
        command += ["--no-repack"]
    if ports:
        # The client only looks up embeddings, and a second thread would spin on the servers' cores.
        command += ["--rpc", ",".join(f"{HOST}:{port}" for port in ports), "-ngl", "999", "-t", "1"]
        command += ["-ts", ",".join("1" * len(ports))]
        command += ["-dev", ",".join(f"RPC{index}" for index in range(len(ports)))]  # and not its own GPU
    else:
        command += ["-t", str(job.threads)]
        command += ["-dev", "none"] if job.device == "cpu" else ["-dev", gpu_name(job.device), "-ngl", "999"]
    return [*command, "-npp", f"{WARM_UP_PROMPT},{job.prompt}", "-ntg", str(job.tokens)]


def run(job: Job, settings: Settings) -> float:
    """Tokens a second, in total."""
    with ExitStack() as stack:
        ports = [stack.enter_context(_rpc_server(job, settings)) for _ in range(job.servers)]
        proxies = [stack.enter_context(delaying_proxy(port, 0)) for port in ports if job.round_trip]
        command = _command(job, settings, [proxy.port for proxy in proxies] or ports)
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        bench = stack.enter_context(
            subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True, env=settings.environment)
        )
        stack.callback(bench.kill)
        assert bench.stdout is not None
        results = []
        for line in bench.stdout:
            if line.startswith("{"):
                results.append(json.loads(line.replace("-nan", "NaN").replace("nan", "NaN")))
                # The weights and the warm-up travel undelayed; the timed tokens follow a whole prompt.
                for proxy in proxies:
                    proxy.round_trip.value = job.round_trip
        if bench.wait() or len(results) != 2:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed:\n{log.read()[-2000:]}")
    return float(results[-1]["speed_tg" if job.tokens else "speed_pp"])


def _remembered() -> dict[str, dict[str, object]]:
    path = machine_folder() / "settings.json"
    return json.loads(path.read_text()) if path.exists() else {}


def forget_settings() -> None:
    (machine_folder() / "settings.json").unlink(missing_ok=True)


def best_settings(job: Job) -> Settings:
    """Tries one setting at a time, from the likeliest pair."""
    key = " ".join(f"{name}={value}" for name, value in asdict(job).items() if value != "cpu")
    if _remembered().get(key, {}).keys() != asdict(Settings()).keys():
        first = Settings(flash_attention=True, spin_count=_BRIEF_SPIN if job.servers else None)
        speeds = {each: run(job, each) for each in (first, replace(first, flash_attention=False))}
        other = replace(max(speeds, key=speeds.__getitem__), spin_count=None if job.servers else _BRIEF_SPIN)
        speeds[other] = run(job, other)
        if not job.servers:  # which never repack
            other = replace(max(speeds, key=speeds.__getitem__), repack=False)
            speeds[other] = run(job, other)
        best = max(speeds, key=speeds.__getitem__)
        note(f"llama.cpp: {key}: {best}, of {', '.join(f'{speed:.1f}' for speed in speeds.values())}")
        chosen = _remembered() | {key: asdict(best)}
        (machine_folder() / "settings.json").write_text(json.dumps(chosen, indent=1))
    return Settings(**_remembered()[key])  # type: ignore[arg-type]
