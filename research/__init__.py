"""The swarm as a transformers model. See `docs/research.md`."""

import peerd.engine  # noqa: F401  # before torch, whose idle threads would spin on the cores of local peers
from peerd.research.assembling import swarm_model
from peerd.research.blocks import SwarmBlocks
from peerd.research.mixin import SwarmModel
from peerd.research.session import InferenceSession

__all__ = ["InferenceSession", "SwarmBlocks", "SwarmModel", "swarm_model"]
