"""Picks the next token, as a pure function, so that any peer with the last block picks the same one.

The arithmetic is in float64: machines whose `exp` differs in the last bit then all but never disagree.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from peerd.engine.backend import Floats
from peerd.engine.tally import Tallies
from peerd.protocol.model import Sampling, Scores

Doubles = NDArray[np.float64]
Ids = NDArray[np.intp]

LARGEST_SCORE = 1e300  # keeps the difference of any two scores finite
SMALLEST_EXPONENT = -700.0  # exp is many times slower where it underflows
DRAW_GROUP = 256


def sample(
    logits: Floats,
    sampling: Sampling,
    tokens: Sequence[int],
    position: int,
    allowed: Ids | None = None,
    tallies: Tallies | None = None,
) -> int:
    """The token for `position`, which follows `tokens[:position]`. The logits must be finite.

    The sequence's `tallies` change nothing, but save counting its earlier tokens again.
    """
    if sampling.temperature == 0 and not (_adjusts(sampling) or sampling.bans) and allowed is None:
        return int(logits.argmax())
    ids, weights = candidates(logits, sampling, tokens, position, allowed, tallies)
    index = _draw(weights, uniform(sampling.seed, position))
    return index if ids is None else int(ids[index])


def candidates(
    logits: Floats,
    sampling: Sampling,
    tokens: Sequence[int],
    position: int,
    allowed: Ids | None = None,
    tallies: Tallies | None = None,
) -> tuple[Ids | None, Doubles]:
    """The ids that pass the filters (None for all), and weights in proportion to their chances.

    The order is transformers': bias, penalties, temperature, top-k, top-p, min-p, typical-p.
    Ids that are not `allowed` are taken out before the filters, so no bias or temperature brings one back.
    """
    scores: NDArray[Any] = logits  # widened as late as possible, since top-k leaves few
    with np.errstate(over="ignore", under="ignore"):
        if _adjusts(sampling):
            scores = _adjusted(logits, sampling, tokens, position, tallies or Tallies())
        ids = _unbanned(allowed, len(logits), sampling, tokens, position)
        if ids is not None:
            scores = scores[ids]
        if sampling.temperature == 0:
            best = np.array([scores.argmax()])
            return best if ids is None else ids[best], np.ones(1)
        if 0 < sampling.top_k < len(scores):
            kept = np.flatnonzero(scores >= np.partition(scores, -sampling.top_k)[-sampling.top_k])
            ids, scores = kept if ids is None else ids[kept], scores[kept]
        weights = np.subtract(scores, scores.max(), dtype=np.float64)
        weights /= sampling.temperature
        np.exp(np.maximum(weights, SMALLEST_EXPONENT, out=weights), out=weights)
    if sampling.top_p < 1:
        kept = _nucleus(scores, weights, sampling.top_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    if sampling.min_p > 0:
        kept = np.flatnonzero(weights >= sampling.min_p)  # The best token weighs exactly 1.
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    if sampling.typical_p < 1:
        kept = _typical(weights, sampling.typical_p)
        ids, weights = kept if ids is None else ids[kept], weights[kept]
    return ids, weights


def uniform(seed: int, position: int) -> float:
    """A number strictly between 0 and 1. A hash, unlike a generator, has no state to hand over."""
    counter = (seed % 2**64).to_bytes(8, "little") + position.to_bytes(8, "little")
    bits = int.from_bytes(hashlib.blake2b(counter, digest_size=8).digest(), "little") >> 12
    return (bits + 0.5) / 2**52


def score(logits: Floats, token: int, rivals: int) -> Scores:
    shifted = np.subtract(logits, logits.max(), dtype=np.float64)
    shifted -= np.log(np.exp(np.maximum(shifted, SMALLEST_EXPONENT)).sum())
    rivals = min(rivals, len(shifted))
    best = np.argpartition(-shifted, rivals - 1)[:rivals].tolist() if rivals else []
    likeliest = sorted(((each, float(shifted[each])) for each in best), key=lambda pair: (-pair[1], pair[0]))
    return Scores(float(shifted[token]), likeliest)


def _unbanned(
    allowed: Ids | None, vocabulary: int, sampling: Sampling, tokens: Sequence[int], position: int
) -> Ids | None:
    banned = [
        token
        for ban in sampling.bans
        if ban.within is None or position - sampling.answer_start < ban.within
        if tuple(tokens[max(0, position - len(ban.after)) : position]) == ban.after
        for token in ban.tokens
        if token < vocabulary
    ]
    if not banned:
        return allowed
    free = np.ones(vocabulary, np.bool_)
    free[banned] = False
    left = np.flatnonzero(free) if allowed is None else allowed[free[allowed]]
    return left if len(left) else allowed


def _adjusts(sampling: Sampling) -> bool:
    penalizes = sampling.repetition_penalty != 1 or sampling.frequency_penalty or sampling.presence_penalty
    return bool(penalizes or sampling.logit_bias)


def _adjusted(
    logits: Floats, sampling: Sampling, tokens: Sequence[int], position: int, tallies: Tallies
) -> Doubles:
    scores = logits.astype(np.float64)
    scores[list(sampling.logit_bias)] += list(sampling.logit_bias.values())
    if sampling.repetition_penalty != 1:
        window = sampling.repetition_window
        if window is None or window >= position:
            seen, _ = tallies.context.count(tokens, 0, position)
        else:
            seen = np.array(tokens[position - window : position], np.intp)
        _penalize(scores, seen, sampling.repetition_penalty)
    if sampling.frequency_penalty or sampling.presence_penalty:
        answered, counts = tallies.answer.count(tokens, sampling.answer_start, position)
        scores[answered] -= sampling.frequency_penalty * counts + sampling.presence_penalty
    return scores


def _penalize(scores: Doubles, seen: Ids, penalty: float) -> None:
    old = scores[seen]
    scores[seen] = np.where(old < 0, old * penalty, old / penalty).clip(-LARGEST_SCORE, LARGEST_SCORE)


def _nucleus(scores: NDArray[Any], weights: Doubles, top_p: float) -> Ids:
    """The fewest best entries that hold `top_p` of the weight. Ties go to the lower index."""
    total = weights.sum()
    # Entries below this floor weigh less than 1 - top_p together, so they need no sorting.
    likely = np.flatnonzero(weights >= min(1.0, (1 - top_p) * total / len(weights)))
    scores = scores[likely]
    cumulative = np.sort(weights[likely])[::-1].cumsum()
    count = min(int(cumulative.searchsorted(top_p * total)) + 1, len(likely))
    # Ranked by score, since a huge temperature makes all the weights equal.
    last = np.partition(scores, -count)[-count]
    kept = scores > last
    kept[np.flatnonzero(scores == last)[: count - np.count_nonzero(kept)]] = True
    return likely.compress(kept)


def _typical(weights: Doubles, typical_p: float) -> Ids:
    """The entries whose surprise is nearest to the expected, until they hold `typical_p` of the weight."""
    chances = weights / weights.sum()
    surprises = -np.log(chances)
    distances = np.abs(surprises - (chances * surprises).sum())
    order = distances.argsort()
    last = min(int(chances[order].cumsum().searchsorted(typical_p)), len(order) - 1)
    return np.flatnonzero(distances <= distances[order[last]])


def _draw(weights: Doubles, point: float) -> int:
    """Finds the group first, because a running sum over a whole vocabulary is slow."""
    groups = np.add.reduceat(weights, np.arange(0, len(weights), DRAW_GROUP)).cumsum()
    target = point * groups[-1]
    group = int(groups.searchsorted(target))
    start = group * DRAW_GROUP
    within = weights[start : start + DRAW_GROUP].cumsum()
    rest = target - groups[group - 1] if group else target
    return start + int(within.searchsorted(min(rest, within[-1])))
