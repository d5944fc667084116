"""Turns a request's wish about reasoning into the variables of the model's chat template."""

from typing import Any

from peerd.daemon.gateway.error_bodies import unsupported
from peerd.protocol.requests.chat import Thinking


def effort_variables(thinking: Thinking, effort: str, path: str) -> dict[str, Any]:
    """Where a template has no degrees, any effort but "none" means on."""
    variables: dict[str, Any] = dict.fromkeys(thinking.switches, effort != "none")
    if thinking.takes_effort:
        return variables | {"reasoning_effort": effort}
    if thinking.mentioned and not thinking.switches and effort == "none":
        raise unsupported(path, "this model's thinking cannot be turned off")
    return variables


def switch_variables(thinking: Thinking, *, on: bool) -> dict[str, Any]:
    """A model that cannot be switched off thinks as little as it can."""
    if thinking.takes_effort and not (on or thinking.switches):
        return {"reasoning_effort": "low"}
    return dict.fromkeys(thinking.switches, on)
