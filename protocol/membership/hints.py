"""How to add a peer, in words that may go to a log or a stranger, and so never hold the invite."""

import shlex


def adding_a_peer(inviter: str, *options: str, model: str | None = None, loopback: bool = False) -> str:
    """`inviter` is a member's label. A joiner gets the default model unless it names another."""
    command = shlex.join(["peerd", *([model] if model else []), *options, "--join"])
    where = ", on that machine and with a --state-dir of its own" if loopback else ""
    return f"`{command}` and the invite that `swarmctl invite` prints on {inviter}{where}"
