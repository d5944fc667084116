"""Runs the chosen rows in interleaved rounds, and gathers each contender's figures."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from bench import kernel
from bench.kernel import LONG_CONTEXT, PROMPT, SESSIONS, SHORT_CONTEXT
from bench.llama import run as llama
from bench.llama.build import gguf
from bench.llama.fork import Fork
from bench.report import Conditions, note
from bench.speed.contenders import in_turns, on_swarm, peerd_swarm, transformers_decoder, weights_per_token
from bench.speed.results import (
    BANDWIDTH,
    GGUF,
    KERNEL,
    PEER_COUNTS,
    PEERD_ENGINES,
    QUANTIZE,
    ROUND_TRIP,
    RPC,
    Results,
)
from bench.speed.workloads import TOKENS, Workloads, edit, witness

Samplers = dict[tuple[str, str], Callable[[], float]]  # by row and contender

_LLAMA_SHAPES = {
    "decode": (SHORT_CONTEXT, TOKENS, 1),
    "long": (LONG_CONTEXT, TOKENS, 1),
    "batch": (SHORT_CONTEXT, TOKENS, SESSIONS),
    "prompt": (PROMPT, 0, 1),
}


@dataclass(frozen=True)
class Plan:
    model: str
    edit_model: str
    threads: int
    rounds: int
    rows: list[str]
    contenders: list[str]
    fork: Path | None
    tuned: bool
    device: str = "cpu"

    @property
    def peerd(self) -> list[str]:
        return [name for name in QUANTIZE if name in self.contenders]

    @property
    def distant(self) -> list[str]:
        """The rows with latency are slow, so only one format runs them."""
        return ["int8"] if "int8" in self.peerd else self.peerd[:1]


class Race:
    """Each group of rows keeps only its own contenders running."""

    def __init__(self, plan: Plan, results: Results, conditions: Conditions) -> None:
        self._plan = plan
        self._results = results
        self._require = conditions.require
        self._work = Workloads(conditions)
        self._witnessed: dict[tuple[str, str], list[list[int]]] = {}

    def run(self) -> None:
        plan = self._plan
        for rows, group in [
            ({*_LLAMA_SHAPES, "token", "cached", "pause"}, self._two_peers),
            ({"latency"}, self._latency),
            ({"edit"}, self._edit),
            ({"peers"}, self._peer_counts),
        ]:
            if rows & set(plan.rows):
                with ExitStack() as self._running:
                    self._interleave(group())
        if "kernel" in plan.rows:
            figures = kernel.measure(plan.model, threads=plan.threads, rounds=plan.rounds)
            self._results.kernel = figures

    def _interleave(self, samplers: Samplers) -> None:
        for index, (row, contender) in in_turns(list(samplers), self._plan.rounds):
            if row != "pause" or index == 0:  # one long prompt already holds many pauses
                figure = samplers[row, contender]()
                self._results.add(row, contender, figure)
                note(f"round {index + 1}: {row}, {contender}: {figure:.4g}")

    def _swarm(self, model: str, contender: str, peers: int = 2, round_trip: float = 0) -> str:
        plan, engine = self._plan, []
        if contender in PEERD_ENGINES:
            model = str(gguf(model, GGUF["q4_k_m"]))
            engine = ["--engine", PEERD_ENGINES[contender], "--device", plan.device]
        start = partial(
            peerd_swarm, model, QUANTIZE.get(contender, "none"), threads=plan.threads, engine=engine
        )
        exact, key = contender != "llamacpp", (model, contender)  # that engine agrees only up to rounding
        if exact and peers > 1 and key not in self._witnessed:
            with start(1) as alone:
                self._witnessed[key] = on_swarm(alone, witness)
        invite = self._running.enter_context(start(peers, round_trip=round_trip))
        answers = on_swarm(invite, witness)  # also the warm-up
        same = self._witnessed.setdefault(key, answers) == answers
        self._require(same or not exact, f"{peers} peers of {contender} gave other tokens than one")
        return invite

    def _kernel_alone(self, name: str) -> Callable[[], float]:
        backend = kernel.load_whole(self._plan.model, self._plan.threads, QUANTIZE[name])
        self._running.callback(backend.close)
        return partial(kernel.decode_speed, backend, kernel.prefill(backend, SHORT_CONTEXT), SHORT_CONTEXT)

    def _llama(self, job: llama.Job) -> Callable[[], float]:
        job = replace(job, device=self._plan.device)
        return partial(
            llama.run,
            job,
            llama.best_settings(job) if self._plan.tuned else llama.Settings(flash_attention=True),
        )

    def _rpc(self, name: str, model: str, prompt: int, tokens: int, round_trip: float) -> Callable[[], float]:
        job = llama.Job(
            model, RPC[name], self._plan.threads, prompt, tokens, servers=2, round_trip=round_trip
        )
        return self._llama(job)

    def _delayed(self, sampler: Callable[[], float], round_trips: float) -> Callable[[], float]:
        """A token that came sooner than its trips allow has found a way round the proxies."""

        def checked() -> float:
            rate = sampler()
            self._require(1 / rate >= round_trips * ROUND_TRIP, f"{rate:.1f} tokens/s escaped the latency")
            return rate

        return checked

    def _two_peers(self) -> Samplers:
        plan, work = self._plan, self._work
        workloads = {
            "decode": partial(work.decode, context=SHORT_CONTEXT, legs=2),
            "token": partial(work.decode, context=SHORT_CONTEXT, legs=2),
            "long": partial(work.decode, context=LONG_CONTEXT, legs=2),
            "batch": partial(work.batch, context=SHORT_CONTEXT, sessions=SESSIONS),
            "prompt": partial(work.prompt, length=PROMPT),
            "cached": work.cached_share,
            "pause": work.longest_pause,
        }
        invites = {
            name: self._swarm(plan.model, name)
            for name in plan.contenders
            if name in QUANTIZE | PEERD_ENGINES
        }
        samplers: Samplers = {}
        for row in (row for row in workloads if row in plan.rows):
            for name in plan.contenders:
                if name in invites:
                    samplers[row, name] = partial(on_swarm, invites[name], workloads[row])
                    if row == "token" and name in QUANTIZE:
                        samplers[row, f"{name} {KERNEL}"] = self._kernel_alone(name)
                elif name in GGUF and row in _LLAMA_SHAPES:
                    job = llama.Job(plan.model, GGUF[name], plan.threads, *_LLAMA_SHAPES[row])
                    samplers[row, name] = self._llama(job)
                elif name == "fork" and plan.fork and row in _LLAMA_SHAPES:
                    job = llama.Job(plan.model, GGUF["q4_k_m"], plan.threads, *_LLAMA_SHAPES[row])
                    if (fork := Fork(plan.fork)).can_run(job):
                        samplers[row, name] = fork.best(job)
                elif (name in RPC and row == "decode") or (row, name) == ("prompt", "rpc_q4_k_m"):
                    samplers[row, name] = self._rpc(name, plan.model, *_LLAMA_SHAPES[row][:2], 0)
                elif (row, name) == ("decode", "transformers"):
                    decoder = transformers_decoder(plan.model, plan.threads, SHORT_CONTEXT, TOKENS)
                    samplers[row, name] = self._running.enter_context(decoder)
            if row == "decode" and plan.device == "cpu" and (weights := weights_per_token(plan.model)):
                self._results.weights = weights
                meter = kernel.bandwidth_meter(2 * weights, plan.threads)
                samplers[row, BANDWIDTH] = self._running.enter_context(meter)
        return samplers

    def _latency(self) -> Samplers:
        plan, samplers = self._plan, Samplers()
        for name in plan.distant + ["llamacpp"] * ("llamacpp" in plan.contenders):
            invite = self._swarm(plan.model, name, round_trip=ROUND_TRIP)
            decode = partial(self._work.decode, context=SHORT_CONTEXT, legs=2)
            samplers["latency", name] = self._delayed(partial(on_swarm, invite, decode), 1.5)
        for name in (name for name in RPC if name in plan.contenders):
            rpc = self._rpc(name, plan.model, SHORT_CONTEXT, TOKENS, ROUND_TRIP)
            samplers["latency", name] = self._delayed(rpc, 2)
        return samplers

    def _edit(self) -> Samplers:
        plan = self._plan
        if not plan.distant:
            return {}
        [name] = plan.distant
        invite = self._swarm(plan.edit_model, name, round_trip=ROUND_TRIP)
        plain = on_swarm(invite, partial(edit, speculate=False))
        note(f"without speculation, {plain.decode_rate:.1f} tokens/s: {plain.text!r}")
        self._require(len(plain.ids) >= TOKENS, f"the edit gave only {len(plain.ids)} tokens")

        def speculating() -> float:
            # Peers keep the steps of an earlier answer, so the same swarm would not compute this one.
            with peerd_swarm(plan.edit_model, QUANTIZE[name], 2, plan.threads, ROUND_TRIP) as fresh:
                trace = on_swarm(fresh, partial(edit, speculate=True))
            self._require(trace.ids == plain.ids, "speculation changed the tokens")
            return trace.decode_rate

        self._running.close()
        samplers: Samplers = {("edit", name): speculating}
        if "rpc" in plan.contenders:
            # Its pace does not depend on the text, so it decodes only the start of the answer.
            rpc = self._rpc("rpc", plan.edit_model, plain.prompt_tokens, TOKENS, ROUND_TRIP)
            samplers["edit", "rpc"] = self._delayed(rpc, 2)
        return samplers

    def _peer_counts(self) -> Samplers:
        samplers: Samplers = {}
        for name in self._plan.peerd[:1]:
            for peers in PEER_COUNTS:
                invite = self._swarm(self._plan.model, name, peers)
                decode = partial(self._work.decode, context=SHORT_CONTEXT, legs=peers)
                samplers[f"peers {peers}", name] = partial(on_swarm, invite, decode)
        return samplers
