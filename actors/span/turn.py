"""One turn on the compute thread, in which a failure stays with the request that caused it."""

from typing import NamedTuple

from peerd.protocol.engine import Engine, EngineLost, Outcome, Work
from peerd.protocol.requests.chat import SchemaTooComplex
from peerd.protocol.span.ledger import CacheEdit, Slot
from peerd.protocol.wire.messages import Fault


class Failure(NamedTuple):
    fault: Fault
    reason: str

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        return cls("schema" if isinstance(error, SchemaTooComplex) else "request", describe_failure(error))


def run_turn(
    engine: Engine, edits: list[CacheEdit], works: dict[Slot, Work]
) -> tuple[dict[Slot, Outcome], dict[Slot, Failure]]:
    """The outcomes, and why each other slot failed. Only `EngineLost` is raised.

    It empties `edits` as it goes, since they may hold evicted caches whose memory is promised to others.
    """
    failures: dict[Slot, Failure] = {}
    while edits:
        failures |= _edit(engine, edits.pop(0))

    outcomes: dict[Slot, Outcome] = {}
    sound = [slot for slot in works if slot not in failures]
    batches = [sound] if sound else []
    for batch in batches:
        try:
            outcomes.update(zip(batch, engine.run([works[slot] for slot in batch]), strict=True))
        except EngineLost:
            raise
        except Exception as error:
            if len(batch) == 1:
                failures[batch[0]] = Failure.of(error)
            else:
                batches += [[slot] for slot in batch]
    return outcomes, failures


def _edit(engine: Engine, edit: CacheEdit) -> dict[Slot, Failure]:
    try:
        if edit.source is None:
            engine.truncate(edit.slot.cache, edit.length)
        else:
            engine.copy_prefix(edit.source.cache, edit.slot.cache, edit.length)
    except EngineLost:
        raise
    except Exception as error:
        return {edit.slot: Failure.of(error)}
    return {}


def describe_failure(error: Exception) -> str:
    # Only the text is kept: a traceback would keep the caches in its frames alive.
    return f"{type(error).__name__}: {error}"[:500]
