"""Turns a request's wish about reasoning into the variables of the model's chat template."""

from typing import Any

from peerd.daemon.gateway.error_bodies import unsupported
from peerd.protocol.requests.chat import EFFORTS, NO_EFFORT, Thinking


def effort_variables(thinking: Thinking, effort: str, path: str) -> dict[str, Any]:
    """A template gets the nearest effort that it knows. Where it has none, any but "none" means on."""
    if effort in NO_EFFORT:
        if thinking.mentioned and not (thinking.switches or thinking.efforts):
            raise unsupported(path, "this model's thinking cannot be turned off")
        return switch_variables(thinking, on=False)
    variables = switch_variables(thinking, on=True)
    if known := [each for each in reversed(EFFORTS) if each in thinking.efforts]:
        if effort not in EFFORTS:
            raise unsupported(path, f"it can only be none, {', '.join(EFFORTS)}")
        wanted = EFFORTS.index(effort)
        variables["reasoning_effort"] = min(known, key=lambda each: abs(EFFORTS.index(each) - wanted))
    return variables


def switch_variables(thinking: Thinking, *, on: bool) -> dict[str, Any]:
    """A model that cannot be switched off thinks as little as it can."""
    variables: dict[str, Any] = dict.fromkeys(thinking.switches, on)
    if not on and thinking.efforts and (thinking.efforts[0] in NO_EFFORT or not thinking.switches):
        variables["reasoning_effort"] = thinking.efforts[0]
    return variables
