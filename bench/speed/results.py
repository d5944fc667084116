"""The figures of a run, their targets, and the tables that show them."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field

from bench.kernel import MODEL, Figures
from bench.report import duration, print_table, ratio_cells, verdict

ROUND_TRIP = 0.020
PEER_COUNTS = (1, 2, 4, 8)
BANDWIDTH, KERNEL = "bandwidth", "kernel"
QUANTIZE = {"exact": "none", "int8": "int8", "int4": "int4"}
GGUF = {"f16": "F16", "q8_0": "Q8_0", "q4_0": "Q4_0", "q4_k_m": "Q4_K_M"}
PEERD_ENGINES = {"gguf": "native", "llamacpp": "llamacpp"}  # on the Q4_K_M file
RPC = {"rpc": "Q8_0", "rpc_q4_k_m": "Q4_K_M"}
SAME_FILE = ("rpc_q4_k_m", "llamacpp", "q4_k_m", "gguf", "fork")
ON_GPU = ("llamacpp", *GGUF, *RPC)
Q4_K_M_BITS = 4.9
# In the order of a round, so that those who are compared run one after the other.
CONTENDERS = {
    "transformers": "transformers fp32",
    "exact": "peerd exact",
    "f16": "llama.cpp F16",
    "q8_0": "llama.cpp Q8_0",
    "int8": "peerd int8",
    "rpc": "llama.cpp Q8_0, RPC",
    "int4": "peerd int4",
    "q4_0": "llama.cpp Q4_0",
    "rpc_q4_k_m": "llama.cpp Q4_K_M, RPC",
    "llamacpp": "peerd on llama.cpp",
    "q4_k_m": "llama.cpp Q4_K_M",
    "gguf": "peerd Q4_K_M",
    "fork": "The fork, Q4_K_M",
}
SPEED_ROWS = {
    "decode": "Decoding",
    "long": "Decoding at 2,048 tokens",
    "batch": "Eight sessions, in total",
    "prompt": "Reading a 512-token prompt",
    "latency": "Decoding, 20 ms round trips",
    "edit": "Editing with speculation, 20 ms round trips",
}
ROWS = [*SPEED_ROWS, "token", "cached", "pause", "peers", "kernel"]

_TARGETS = {
    ("exact", "transformers"): {"decode": 2.5},
    ("exact", "f16"): {"decode": 1.3, "long": 1.4, "batch": 1.7, "prompt": 1.2},
    ("int8", "q8_0"): {"decode": 1.5, "long": 1.7, "batch": 1.8, "prompt": 1.6},
    ("int4", "q4_0"): {},
    ("int8", "rpc"): {"decode": 1.9, "latency": 1.5, "edit": 3.0},
    ("gguf", "q4_k_m"): {"decode": 1.4, "batch": 1.8, "prompt": 2.0},
    ("gguf", "fork"): {"decode": 1.2, "batch": 1.3, "prompt": 1.2},
    ("llamacpp", "q4_k_m"): {"decode": 0.9, "prompt": 0.9},
    ("llamacpp", "rpc_q4_k_m"): {"decode": 1.0, "prompt": 1.0, "latency": 1.0},
}
_TARGETS_OF_OTHER_MODELS = _TARGETS | {
    pair: {"decode": 1.3, "batch": 1.5, "prompt": 1.5} for pair in [("exact", "f16"), ("int8", "q8_0")]
}
_BITS = {"transformers": 32, "exact": 12, "f16": 16}  # of a bfloat16 checkpoint
_NOMINAL_BITS = (
    _BITS
    | dict.fromkeys(("int8", "q8_0", "rpc"), 8.5)
    | dict.fromkeys(("int4", "q4_0"), 4.5)
    | dict.fromkeys(SAME_FILE, Q4_K_M_BITS)
)
_KERNEL_SHARE, _CACHED_SHARE, _PAUSE_SECONDS = 0.8, 0.1, 0.5
_TOKEN_SHARE, _HOP_SECONDS = 0.9, 0.0005


@dataclass
class Results:
    samples: dict[tuple[str, str], list[float]] = field(default_factory=dict)  # one figure for each round
    weights: int = 0
    kernel: Figures | None = None
    model: str = MODEL

    def add(self, row: str, contender: str, figure: float) -> None:
        self.samples.setdefault((row, contender), []).append(figure)

    def medians(self, row: str) -> dict[str, float]:
        present = (name for name in CONTENDERS if (row, name) in self.samples)
        return {name: statistics.median(self.samples[row, name]) for name in present}

    def ratios(self, row: str, ours: str, theirs: str) -> list[float]:
        """One for each round, because the machine's pace drifts between rounds."""
        pairs = zip(self.samples.get((row, ours), []), self.samples.get((row, theirs), []), strict=False)
        return [mine / other for mine, other in pairs]

    def print(self) -> None:
        names = [name for name in CONTENDERS if any(name in self.medians(row) for row in SPEED_ROWS)]
        print_table(["Tokens a second", *(CONTENDERS[name] for name in names)], self._speeds(names))
        print_table(["Row", "Contenders", "Ratio", "Range", "Target"], self._comparisons())
        print_table(
            ["Peers", "Contender", "Tokens a second", "Each added peer", "Range", "Target"], self._hops()
        )
        print_table(["Measure", "Figure", "Target"], self._others())

    def _speeds(self, names: list[str]) -> Iterator[list[str]]:
        for row, title in SPEED_ROWS.items():
            if medians := self.medians(row):
                yield [title, *(f"{medians[name]:.1f}" if name in medians else "" for name in names)]
        if self.medians("decode") and (ceilings := self.samples.get(("decode", BANDWIDTH))):
            title = f"Decoding's share of {statistics.median(ceilings) / 1e9:.1f} GB/s"
            yield [title, *map(self._ceiling_share, names)]

    def _ceiling_share(self, name: str) -> str:
        ratios = self.ratios("decode", name, BANDWIDTH)
        return f"{statistics.median(ratios) * self.weights * _NOMINAL_BITS[name] / 8:.0%}" if ratios else ""

    def _comparisons(self) -> Iterator[list[str]]:
        for (ours, theirs), targets in (
            _TARGETS if self.model == MODEL else _TARGETS_OF_OTHER_MODELS
        ).items():
            for row, title in SPEED_ROWS.items():
                if ratios := self.ratios(row, ours, theirs):
                    pair = f"{CONTENDERS[ours]} / {CONTENDERS[theirs]}"
                    yield [title, pair, *ratio_cells(ratios, targets.get(row))]
        for name, speed in self.medians("token").items():
            if ratios := self.ratios("token", name, f"{name} {KERNEL}"):
                pair = f"{CONTENDERS[name]}, at {speed:.1f} / its kernel"
                yield ["A whole token", pair, *ratio_cells(ratios, _TOKEN_SHARE if name == "int8" else None)]

    def hop_seconds(self, contender: str, peers: int) -> list[float]:
        pairs = zip(
            self.samples["peers 1", contender], self.samples[f"peers {peers}", contender], strict=True
        )
        return [(1 / split - 1 / whole) / (peers - 1) for whole, split in pairs]

    def _hops(self) -> Iterator[list[str]]:
        for peers in PEER_COUNTS:
            for name, speed in self.medians(f"peers {peers}").items():
                cells = ["", "", ""]
                if peers > 1:
                    cost = statistics.median(costs := self.hop_seconds(name, peers))
                    spread = f"{min(costs) * 1000:.2f} to {max(costs) * 1000:.2f}"
                    goal = verdict(duration(_HOP_SECONDS), cost <= _HOP_SECONDS)
                    cells = [f"{cost * 1000:.2f} ms a token", spread, goal]
                yield [str(peers), CONTENDERS[name], f"{speed:.1f}", *cells]

    def _others(self) -> Iterator[list[str]]:
        for name, share in self.medians("cached").items():
            title = f"First token with 2,000 cached, of the cold time, {CONTENDERS[name]}"
            yield [title, f"{share:.1%}", verdict(f"{_CACHED_SHARE:.0%}", share <= _CACHED_SHARE)]
        for name, pause in self.medians("pause").items():
            title = f"Longest pause beside a 4,000-token prompt, {CONTENDERS[name]}"
            yield [title, duration(pause), verdict(duration(_PAUSE_SECONDS), pause < _PAUSE_SECONDS)]
        if kernel := self.kernel:
            title = f"The exact {kernel.variant} kernel alone, share of {kernel.bandwidth / 1e9:.1f} GB/s"
            goal = verdict(f"{_KERNEL_SHARE:.0%}", kernel.bandwidth_share >= _KERNEL_SHARE)
            yield [title, f"{kernel.bandwidth_share:.0%} at {kernel.decode:.1f} tokens/s", goal]
