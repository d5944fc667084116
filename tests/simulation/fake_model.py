"""A model of hashes. Each position depends on all before it, so any wrong reuse changes the answer."""

import struct
import weakref

import msgspec

from peerd.protocol.engine import EngineInfo, Outcome
from peerd.protocol.errors import InvalidRequest
from peerd.protocol.model import Blocks, CacheShape, Manifest, ModelInfo, Sampling, Scores, Tensor

BLOCKS = 6
END = 0
POISON = 1  # the engine raises on this token, and never samples it
# Letters, and an emoji and a Chinese character in two halves each.
PIECES = [b"", b"!", b"a", b"b", b"ab", b"c", b" ", b"\xf0\x9f", b"\x98\x80", b"\xe4\xb8", b"\xadc", b"d"]
WORDS = range(2, len(PIECES))
REPLAY_ROWS = 4
SHAPE = CacheShape(block_bytes=10, output_bytes=4, page=2)
MODEL = ModelInfo(
    Manifest("fake", None, {"config.json": "0"}), BLOCKS, len(PIECES), 4096, frozenset([END]), Sampling()
)


def shape_of(width):
    return msgspec.structs.replace(SHAPE, output_bytes=4 * width)


def activation(digest, block):
    return hash((digest, block))


def sample(output, tokens, seed):
    """Mostly repeats what followed the last token before, so that guesses from the text are often right."""
    draw = hash((output, seed, len(tokens)))
    if draw % 41 == 0:
        return END
    earlier = [
        after for token, after in zip(tokens[-9:], tokens[-9:][1:], strict=False) if token == tokens[-1]
    ]
    return earlier[-1] if earlier and draw % 4 else WORDS[draw // 41 % len(WORDS)]


def score(output, token):
    return Scores(-float(hash((output, token)) % 1000), [])


def first_digest(adapter):
    return int(adapter or "0", 16) % 2**31


def reference(prompt, options, limit, adapter=None):
    """The ids, text and finish reason of one healthy machine, worked out without the code under test."""
    tokens, digest, finish = list(prompt), first_digest(adapter), "length"
    for token in prompt:
        digest = hash((digest, token))
    if options.max_new_tokens is not None:
        limit = len(prompt) + options.max_new_tokens
    text = ""
    while len(tokens) < limit and finish == "length":
        tokens.append(sample(activation(digest, BLOCKS), tokens, options.seed))
        digest = hash((digest, tokens[-1]))
        text = FakeText().decode(tokens[len(prompt) :])
        stops = [text.index(stop) for stop in options.stop if stop in text]
        if stops or (tokens[-1] == END and not options.ignore_eos):
            text, finish = text[: min(stops, default=None)], "stop"
    return tokens[len(prompt) :], text, finish


class FakeText:
    def encode(self, text, *, first):
        return [PIECES.index(letter.encode()) for letter in text]

    def render_chat(self, messages, options):
        raise InvalidRequest("this model has no chat template")

    def spell(self, ids):
        return b"".join(PIECES[token] or b"<end>" for token in ids).decode(errors="replace")

    def piece(self, token):
        return PIECES[token]

    def decode(self, ids):
        return b"".join(PIECES[token] for token in ids).decode(errors="replace")


class FakeCache:
    def __init__(self, blocks, adapter=None):
        self.blocks, self.adapter = blocks, adapter
        self.rows = []  # of (token, digest)
        self.room = 0
        self.lag = 0  # how many of the rows it must compute again before it can go on


class FakeEngine:
    outage = None

    def __init__(self, blocks, *, rewinds=True, precision="exact", adapters=(), width=1, snapshots=1):
        """Activations are padded to take the bytes of `width` floats.

        A cache goes back to a multiple of `snapshots`, and catches up by `REPLAY_ROWS` in each call.
        """
        self._snapshots = snapshots
        self.shape = shape_of(width)
        self.info = EngineInfo(blocks, "fake", "none", precision, rewinds, self.shape, adapters=adapters)
        self.caches = weakref.WeakSet()
        self.computed = 0  # tokens times blocks
        self.batches = []  # each call's token counts
        self.misuses = []  # which a span would otherwise contain as a request's failure

    @property
    def held_bytes(self):
        return sum(
            self.shape.size(cache.blocks.count, max(cache.room, len(cache.rows))) for cache in self.caches
        )

    def _require(self, condition, what):
        if not condition:
            self.misuses.append(what)
            raise ValueError(what)

    def new_cache(self, blocks, adapter=None):
        self._require(self.info.blocks.covers(blocks), "a cache for blocks that the span lacks")
        self._require(adapter in (None, *(a.digest for a in self.info.adapters)), "an adapter that it lacks")
        self.caches.add(cache := FakeCache(blocks, adapter))
        return cache

    def copy_prefix(self, source, target, length):
        self._require(not target.rows and source.blocks == target.blocks, "a copy between unlike caches")
        target.rows, target.lag = list(source.rows), source.lag
        self.truncate(target, length)

    def truncate(self, cache, length):
        self._require(length <= len(cache.rows), "a cache is shorter than its span believes")
        self._require(self.info.rewinds or length == len(cache.rows), "a cache that cannot go back was cut")
        if length < len(cache.rows):
            cache.lag = length % self._snapshots
        del cache.rows[length:]
        cache.room = 0

    def run(self, batch):
        if any(POISON in work.tokens[work.position :] for work in batch):
            raise FloatingPointError("the activations are not finite")
        self.batches.append([len(work.tokens) - work.position for work in batch])
        return [self._run_one(work) for work in batch]

    def _run_one(self, work):
        cache, end = work.cache, len(work.tokens)
        if work.position < end:
            self.truncate(cache, work.position)
            cache.room = work.room
            if cache.lag and work.may_wait:
                self.computed += min(cache.lag, REPLAY_ROWS) * cache.blocks.count
                cache.lag = max(0, cache.lag - REPLAY_ROWS)
                return Outcome(catching_up=True)
        inputs = struct.unpack_from(f"{work.hidden.shape[0]}q", work.hidden.data) if work.hidden else ()
        for position in range(work.position, end):
            token = work.tokens[position]
            digest = hash((cache.rows[-1][1] if cache.rows else first_digest(cache.adapter), token))
            if cache.blocks.start:
                digest += inputs[position - work.hidden_position] - activation(digest, cache.blocks.start)
            cache.rows.append((token, digest))
            self.computed += cache.blocks.count
        outputs = [activation(digest, cache.blocks.end) for _, digest in cache.rows[end - work.outputs : end]]
        tokens = [token for token, _ in cache.rows]
        data = struct.pack(f"{len(outputs)}q", *outputs).ljust(len(outputs) * self.shape.output_bytes)
        return Outcome(
            Tensor("int64", (len(outputs),), data) if outputs else None,
            [
                sample(
                    activation(cache.rows[last][1], cache.blocks.end), tokens[: last + 1], work.sampling.seed
                )
                for last in range(end - work.samples, end)
            ],
            prompt_scores=[
                score(activation(cache.rows[at - 1][1], cache.blocks.end), tokens[at]) for at in work.scored
            ],
        )


class FakeDraft(FakeEngine):
    """The whole model, but for a wrong token now and then, which may lie outside the vocabulary."""

    def __init__(self, errors, snapshots=1):
        super().__init__(Blocks(0, BLOCKS), snapshots=snapshots)
        self._errors = errors

    def _run_one(self, work):
        wrong = len(work.tokens) % self._errors == 0
        outcome = super()._run_one(work)
        return msgspec.structs.replace(outcome, sampled=[token + 2 * wrong for token in outcome.sampled])
