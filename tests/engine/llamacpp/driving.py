"""Spans on llama.cpp in this very process, which start much faster than in a child."""

import contextlib
import mmap

import numpy as np
import psutil

from peerd.engine.files.checkpoint import outline_checkpoint
from peerd.engine.files.gguf.weights import GgufWeights
from peerd.engine.llamacpp import costs, loading
from peerd.engine.llamacpp.inside.span import Span
from peerd.engine.llamacpp.messages import Failed, Shared
from peerd.protocol.engine import EngineLost
from peerd.protocol.model import Blocks


class InProcess:
    outage = None

    def __init__(self, excerpt, load, shape, progress):
        self._shared = Shared(mmap.mmap(-1, Shared.size(*shape)), *shape)
        self.span = Span(load, self._shared, excerpt.read)
        self.loaded, self.close = self.span.loaded, self.span.close

    def ready(self):
        return self._shared

    def call(self, request):
        if isinstance(reply := self.span.answer(request), Failed):
            raise EngineLost(reply.reason)
        return reply


def weights_of(path):
    """Unchecked, so that nothing is hashed and no tokenizer is needed."""
    outline, data = outline_checkpoint(str(path), lambda *_: None), np.memmap(path, np.uint8, "r")
    tensors = outline.contents.tensors
    return GgufWeights(outline.config, outline.contents, lambda name, a, b: data[tensors[name].offset :][a:b])


def span_of(path, start, end, *, tokens=1024, threads=1, **resources):
    """Its cache has room for `tokens`. `resources` may name a `device`, and its `device_bytes`."""
    weights = path if isinstance(path, GgufWeights) else weights_of(path)
    budget = costs.footprint(weights.contents, weights.block_count).cache.size(end - start, tokens)
    resources = loading.Resources(threads, **{"cache_bytes": budget} | resources)
    return loading.load(weights, Blocks(start, end), resources, lambda *_: None, InProcess)


def child_of(pid=None):
    """The llama.cpp process of that one, or of this."""
    for child in psutil.Process(pid).children():
        with contextlib.suppress(psutil.Error):
            if "peerd.engine.llamacpp.inside.main" in child.cmdline():
                return child
    return None
