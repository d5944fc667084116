"""Asks llama.cpp for its GPUs, in a process of its own, since a driver may crash or keep memory."""

import functools
from contextlib import closing

import structlog

from peerd.engine.llamacpp.child import Child, ChildDied
from peerd.engine.llamacpp.installation import unavailable
from peerd.engine.llamacpp.messages import Gpu, Gpus, ListGpus

log = structlog.get_logger()


@functools.cache
def gpus() -> list[Gpu]:
    if unavailable():
        return []
    try:
        with closing(Child()) as child:
            reply = child.call(ListGpus())
    except ChildDied as error:
        log.warning("llama.cpp could not list its GPUs", reason=str(error))
        return []
    assert isinstance(reply, Gpus)
    return reply.gpus
