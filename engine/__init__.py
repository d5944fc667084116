"""Checkpoints, blocks, sampler and tokenizer. Synchronous, and free of the swarm's networking."""

import os

# Idle OpenMP threads that spin for long take the cores of the next peer on the same machine. The runtime
# reads this when torch is imported, which several modules here can cause.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")
