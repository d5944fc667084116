"""Aims a storm's fault at a session that has a warm spare, which chance alone seldom does."""

import trio

from peerd.protocol.routes.routing import overlap

FAULTS = ["kill", "kill", "drain", "freeze"]


async def strike_beside_a_spare(storm):
    """Mostly at the leg that it stands in for, else at the spare."""
    peers = storm.swarm.peers
    for _ in range(15):
        await trio.sleep(0.04)
        spans = [(peer, peer.span) for peer in peers if peer.span]
        warm = [(peer, each.blocks) for peer, span in spans for each in span._load.spares if each.cached]
        if warm:
            spare, blocks = storm.random.choice(warm)
            legs = [p for p, s in spans for leg in s._legs.values() if overlap(leg.opening.blocks, blocks)]
            if victims := [peer for peer in [*legs * 3, spare] if peer not in storm.safe]:
                storm.strike(storm.random.choice(victims), storm.random.choice(FAULTS))
            return
