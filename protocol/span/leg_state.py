"""The life of a leg on its span, as one table."""

from enum import Enum, auto


class LegState(Enum):
    OPEN = auto()
    COMPILING = auto()  # its steps wait for its grammar
    RUNNING = auto()  # an engine call holds its step
    HALTING = auto()  # likewise, but it will never run again
    HALTED = auto()
    CLOSED = auto()  # at most its reservation is kept


class LegEvent(Enum):
    COMPILE = auto()
    START = auto()  # of an engine call
    RETURN = auto()  # of either
    HALT = auto()  # by its entry, or by a failure
    CLOSE = auto()


# What is absent is a bug of ours: a halted leg never starts, and no cache is freed under the engine.
TRANSITIONS = {
    LegState.OPEN: {
        LegEvent.COMPILE: LegState.COMPILING,
        LegEvent.START: LegState.RUNNING,
        LegEvent.HALT: LegState.HALTED,
    },
    LegState.COMPILING: {LegEvent.RETURN: LegState.OPEN, LegEvent.HALT: LegState.HALTED},
    LegState.RUNNING: {LegEvent.RETURN: LegState.OPEN, LegEvent.HALT: LegState.HALTING},
    LegState.HALTING: {LegEvent.RETURN: LegState.HALTED, LegEvent.HALT: LegState.HALTING},
    LegState.HALTED: {LegEvent.CLOSE: LegState.CLOSED, LegEvent.HALT: LegState.HALTED},
    LegState.CLOSED: {LegEvent.HALT: LegState.CLOSED},
}


def next_state(state: LegState, event: LegEvent) -> LegState:
    assert event in TRANSITIONS[state], f"a leg that is {state.name} cannot {event.name}"
    return TRANSITIONS[state][event]
