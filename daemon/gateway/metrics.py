"""One peer's Prometheus metrics. The registry is its own, since several peers may share a process."""

from collections.abc import Sequence
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from peerd.protocol.doctor.status import PeerState, peer_status
from peerd.protocol.errors import SwarmError
from peerd.protocol.membership.records import PeerRecord
from peerd.protocol.model import Blocks
from peerd.protocol.requests.reports import CallReport
from peerd.protocol.wire.messages import SessionInfo

_WAIT_BUCKETS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
_TOKEN_BUCKETS = (0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.2, 0.35, 0.5, 1, 2.5, 5)
_ENDINGS = ("done", *(kind.code for kind in SwarmError.__subclasses__()))
_LIVE_STATES = [state for state in get_args(PeerState) if state not in ("silent", "left")]


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, meaning: str, buckets: Sequence[float]) -> Histogram:
            return Histogram(f"peerd_{name}_seconds", meaning, buckets=buckets, registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"peerd_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"peerd_{name}", meaning, labels, registry=registry)

        self._first_token = histogram("time_to_first_token", "From arrival to first token", _WAIT_BUCKETS)
        self._per_token = histogram("time_per_token", "A request's mean, after its first", _TOKEN_BUCKETS)
        self._queue_wait = histogram("queue_wait", "From arrival to an open route", _WAIT_BUCKETS)
        self._endings = counter("requests", "Requests that entered here and have ended", "ending")
        self._reroutes = counter("reroutes", "Routes that requests took after their first")
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included")
        self._cached_tokens = counter("cached_tokens", "Prompt tokens that no peer had to compute")
        self._completion_tokens = counter("completion_tokens", "Generated tokens")
        self._sessions = gauge("sessions", "Open sessions that entered here")
        self._queue = gauge("queue_length", "Requests that wait here for a route")
        self._legs = gauge("legs", "Open legs on this peer's blocks")
        self._reserved = gauge("cache_reserved_bytes", "Cache promised to sessions")
        self._prefixes = gauge("cache_prefix_bytes", "Cache that holds prefixes until the room is needed")
        self._budget = gauge("cache_total_bytes", "This peer's cache budget")
        self._peers = gauge("peers", "Live peers, this one included", "state")
        self._missing = gauge("missing_blocks", "Blocks that no live peer serves")
        for ending in _ENDINGS:  # a series that begins at 1 would hide its first rise from rate()
            self._endings.labels(ending)

    def report(self, call: CallReport) -> None:
        self._endings.labels(call.ending).inc()
        self._reroutes.inc(call.reroutes)
        self._prompt_tokens.inc(call.prompt_tokens)
        self._cached_tokens.inc(call.cached_tokens)
        self._completion_tokens.inc(call.completion_tokens)
        for histogram, seconds in (
            (self._queue_wait, call.route_seconds),
            (self._first_token, call.first_token_seconds),
            (self._per_token, call.seconds_per_token),
        ):
            if seconds is not None:
                histogram.observe(seconds)

    def see_peer(self, own: PeerRecord, sessions: Sequence[SessionInfo]) -> None:
        status = peer_status(own)
        self._sessions.set(status.sessions)
        self._queue.set(sum(session.state.startswith("waiting") for session in sessions))
        self._legs.set(status.legs)
        self._reserved.set(status.cache_reserved_bytes)
        self._prefixes.set(status.cache_prefix_bytes)
        self._budget.set(status.cache_total_bytes)

    def see_swarm(self, live: Sequence[PeerRecord], missing: Sequence[Blocks]) -> None:
        states = [peer_status(record).state for record in live]
        for state in _LIVE_STATES:
            self._peers.labels(state).set(states.count(state))
        self._missing.set(sum(blocks.count for blocks in missing))
