"""What `swarmctl doctor` asks of each peer."""

import msgspec

EXAMINER_SERVICE = "examiner"


class Refusal(msgspec.Struct, frozen=True):
    """Someone whom a peer lately turned away."""

    host: str
    reason: str


class Examine(msgspec.Struct, frozen=True, tag="examine"):
    pass


class Examination(msgspec.Struct, frozen=True, tag="examination"):
    pass
