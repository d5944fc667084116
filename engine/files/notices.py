"""A log for code that runs in `swarmctl` as well as in a peer."""

import sys
from typing import Any

import structlog


def notices() -> Any:
    """Left to itself, structlog would write among the JSON on `swarmctl`'s stdout."""
    return structlog.wrap_logger(None if structlog.is_configured() else structlog.PrintLogger(sys.stderr))
