"""A client that either installation can run: `asking.py INVITE REQUESTS`, with JSON in and out."""

import asyncio
import json
import sys

from peerd.client import Route, SwarmError, Token, connect

PATIENCE_SECONDS = 90


async def answer(swarm, request):
    try:
        async with swarm.generate(**request, timeout=PATIENCE_SECONDS) as stream:
            events = [event async for event in stream.events()]
    except SwarmError as error:
        return {"error": error.code, "message": error.message}
    tokens = [event for event in events if isinstance(event, Token)]
    return {
        "routes": [[leg.peer for leg in event.legs] for event in events if isinstance(event, Route)],
        "ids": [token.id for token in tokens],
        "logprobs": [[[each.id, each.logprob] for each in token.top_logprobs] for token in tokens],
        "text": stream.result.text,
        "cached": stream.result.cached_tokens,
        "confirmed": [leg.confirmed for leg in stream.result.closed],
    }


def ask(invite, *requests):
    """Each request is the arguments of one `generate`."""

    async def answers():
        async with connect(invite) as swarm:
            return [await answer(swarm, request) for request in requests]

    return asyncio.run(answers())


if __name__ == "__main__":
    print(json.dumps(ask(sys.argv[1], *json.loads(sys.argv[2]))))
