"""Versions of the release and of what it sends."""

RELEASE = "0.1.0"

# Two peers talk if each one's WIRE is at least the other's OLDEST_WIRE.
WIRE = 4
OLDEST_WIRE = 1
CREDIT_WIRE = 2  # from this one on, large messages travel in pieces, against credit
SCORING_WIRE = 3  # from this one on, a last leg scores prompts and knows all of `Sampling`
MODELS_WIRE = 4  # from this one on, a swarm may serve several models
SPARES_WIRE = 4  # from this one on, a span can be a warm spare, and feed one
KEYS_WIRE = 4  # from this one on, a peer takes a new key from its neighbours
RETURNING_WIRE = 4  # from this one on, a bare `peerd` comes back as it last ran
WEIGHTS_WIRE = 4  # from this one on, a peer offers its models' files to the others
