"""An idle peer's traffic in simulated swarms of 20 and of 200: `python -m bench.gossip`.

These are counts on a virtual clock, so they are the same on every machine. Kademlia's traffic is left out.

Both sizes have the same churn. The bytes, in and out, include heartbeats, packet headers and an allowance
for each handshake. The swarms gather without the exchange with every peer that precedes `ready`; those who
join or restart during the churn do make it. A run takes about three minutes of one core.
"""

import argparse
import sys

from tests.simulation.crowd import measure

_SMALL = 20
_ALLOWED_RATIO = 3


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", type=int, default=200, help="in the larger swarm")
    parser.add_argument("--seconds", type=int, default=60, help="of churn")
    parser.add_argument("--events", type=int, default=12, help="kills, joins, stops and restarts")
    parser.add_argument("--per-peer", action="store_true", help="scale the events with the swarm's size")
    parser.add_argument("--warm-up", type=int, default=110, help="seconds for the start's news to pass")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()

    print("peers  events  bytes/s  dials/min  wrong views")
    results = []
    for peers in (_SMALL, options.peers):
        events = options.events * peers // _SMALL if options.per_peer else options.events
        result = measure(
            peers, events=events, seconds=options.seconds, warm_up=options.warm_up, seed=options.seed
        )
        results.append(result)
        figures = f"{result.bytes_per_second:7.0f}  {result.dials_per_minute:9.1f}  {result.disagreements:11}"
        print(f"{peers:5}  {events:6}  {figures}", flush=True)
    ratio = results[1].bytes_per_second / results[0].bytes_per_second
    print(f"ratio {ratio:.2f}, allowed {_ALLOWED_RATIO}")
    return int(ratio > _ALLOWED_RATIO or any(result.disagreements for result in results))


if __name__ == "__main__":
    sys.exit(main())
