"""The peak memory of a peer that holds a third of a model: `python -m bench.memory`.

Three real peers hold the first, middle and last third, exact and then as int8, and answer a request
together. The peak is Linux's high-water mark of each process's resident memory, so it covers loading too.
The bound is 1.15 times the peer's weights, plus the cache that the request used, plus 600 MB.
"""

import json
import re
import subprocess
from pathlib import Path

from bench.report import Conditions, note, parser_for, print_heading, print_table, verdict
from bench.swarm import PeerProcess, clean_environment, local_swarm, program
from peerd.daemon.admin.commands import ask_peer
from peerd.engine.choice import EngineOptions
from peerd.engine.engines import footprint
from peerd.engine.files.checkpoint import Checkpoint, open_checkpoint
from peerd.protocol.doctor.status import Status
from peerd.protocol.model import Blocks

MODEL = "HuggingFaceTB/SmolLM2-1.7B"
WEIGHTS_FACTOR = 1.15
ALLOWANCE_BYTES = 600_000_000

# Longer than one chunk, so that the peak includes a full step's scratch memory.
_PROMPT = "The quick brown fox jumps over the lazy dog. " * 26 + "\n\nThe capital of France is"
_EXPECTED = "Paris"


def peak_bytes(peer: PeerProcess) -> int:
    mark = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{peer.process.pid}/status").read_text())
    assert mark is not None
    return int(mark[1]) * 1024


def _answer(peer: PeerProcess) -> str:
    command = [program("swarmctl"), "generate", _PROMPT, "--json", "--state-dir", str(peer.state_dir)]
    command += ["--max-new-tokens", "8", "--temperature", "0"]
    output = subprocess.run(command, stdout=subprocess.PIPE, env=clean_environment()).stdout
    ending = json.loads(output.splitlines()[-1])
    if ending["type"] != "done":
        raise RuntimeError(f"swarmctl generate failed: {ending}")
    return str(ending["text"])


def measure(model: str, checkpoint: Checkpoint, quantize: str, conditions: Conditions) -> list[list[str]]:
    total, sizes = checkpoint.info.blocks, footprint(checkpoint, EngineOptions(1, quantize=quantize))
    thirds = [Blocks(total * third // 3, total * (third + 1) // 3) for third in range(3)]
    with local_swarm(model) as local:
        peers = local.start(*map(str, thirds), options=("--quantize", quantize, "--device", "cpu"))
        loading = [peak_bytes(peer) for peer in peers]
        text = _answer(peers[-1])
        peaks = [peak_bytes(peer) for peer in peers]
        reports = {each.id: each for each in ask_peer(peers[-1].state_dir, "status", Status).peers}
    note(f"--quantize {quantize}: {text!r}")
    conditions.require(_EXPECTED in text, f"with --quantize {quantize}, the answer was {text!r}")
    rows = []
    for blocks, peer, loaded, peak in zip(thirds, peers, loading, peaks, strict=True):
        weights, cache = sizes.weights(blocks), reports[peer.id].cache_prefix_bytes
        conditions.require(cache, f"the peer with blocks {blocks} took no part in the answer")
        bound = WEIGHTS_FACTOR * weights + cache + ALLOWANCE_BYTES
        *figures, target = (f"{size / 1e6:,.0f} MB" for size in (weights, cache, loaded, peak, bound))
        rows.append([quantize, str(blocks), *figures, verdict(target, peak <= bound)])
    return rows


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--model", default=MODEL)
    model, conditions = parser.parse_args().model, Conditions()
    checkpoint = open_checkpoint(model, progress=lambda *_: None)
    rows = measure(model, checkpoint, "none", conditions) + measure(model, checkpoint, "int8", conditions)
    print_heading(f"{model} on three peers")
    print_table(["Quantize", "Blocks", "Weights", "Used cache", "Peak once loaded", "Peak", "Bound"], rows)
    conditions.exit()


if __name__ == "__main__":
    main()
