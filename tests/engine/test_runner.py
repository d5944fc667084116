"""The `Engine` interface, on both paths."""

import numpy as np
import pytest
from msgspec.structs import replace

from peerd.engine.files.weights import to_float32
from peerd.protocol.engine import Work
from peerd.protocol.model import Blocks, Sampling, Tensor
from tests.engine.driving import PATHS, load, values
from tests.models import TINY_VOCABULARY

WHOLE, FRONT, BACK = Blocks(0, 6), Blocks(0, 2), Blocks(2, 6)
TOKENS = np.random.default_rng(0).integers(TINY_VOCABULARY, size=150).tolist()
OTHER = TOKENS[:70] + TOKENS[:30]
SEEDED = Sampling(seed=7, repetition_penalty=1.5)
ROW = Tensor("float32", (1, 128), np.ones(128, np.float32).tobytes())


@pytest.fixture(scope="module", params=PATHS)
def engine(request, tiny):
    return load(tiny, 0, 6, request.param)


def outputs(engine, cache, tokens, position=0, **options):
    return engine.run([Work(cache, tokens, position, outputs=len(tokens), **options)])[0].hidden


def fresh(engine, tokens, blocks=WHOLE, **options):
    return outputs(engine, engine.new_cache(blocks), tokens, **options)


def assert_same(engine, actual, expected):
    tolerance = 0 if engine.info.path == "native" else 1e-3
    np.testing.assert_allclose(values(actual), values(expected), rtol=0, atol=tolerance)


def test_chunks_give_the_same_outputs(engine):
    cache = engine.new_cache(WHOLE)
    for start, end in [(0, 15), (15, 16), (16, 17), (17, 140), (140, 150)]:
        chunked = outputs(engine, cache, TOKENS[:end], start)
    assert_same(engine, chunked, fresh(engine, TOKENS))


def test_a_work_replaces_what_followed_its_position_and_can_be_repeated(engine):
    cache = engine.new_cache(WHOLE)
    outputs(engine, cache, TOKENS)
    for _ in range(2):
        assert_same(engine, outputs(engine, cache, OTHER, 70), fresh(engine, OTHER))


def test_a_work_with_nothing_new_leaves_a_longer_cache_alone(engine):
    cache = engine.new_cache(WHOLE)
    whole = outputs(engine, cache, TOKENS)
    assert (values(outputs(engine, cache, TOKENS[:20], 20)) == values(whole)[:20]).all()
    assert outputs(engine, cache, TOKENS, 150) == whole


def test_a_copied_prefix_is_independent_of_its_source(engine):
    source, target = engine.new_cache(WHOLE), engine.new_cache(WHOLE)
    outputs(engine, source, TOKENS)
    engine.copy_prefix(source, target, 70)
    assert_same(engine, outputs(engine, target, OTHER, 70), fresh(engine, OTHER))
    assert_same(engine, outputs(engine, source, [*TOKENS, 5], 150), fresh(engine, [*TOKENS, 5]))


def test_truncating_drops_the_rest(engine):
    cache = engine.new_cache(WHOLE)
    outputs(engine, cache, TOKENS)
    engine.truncate(cache, 70)
    with pytest.raises(ValueError, match="gap"):
        outputs(engine, cache, TOKENS, 71)
    assert_same(engine, outputs(engine, cache, OTHER, 70), fresh(engine, OTHER))


def test_parts_of_a_span_chain_up_to_the_whole_and_skip_spare_rows(engine):
    middle = fresh(engine, TOKENS, Blocks(2, 3), hidden=fresh(engine, TOKENS, FRONT))
    cache = engine.new_cache(Blocks(3, 6))
    outputs(engine, cache, TOKENS[:40], hidden=middle)
    rest = Tensor("float32", (120, 128), values(middle)[30:].tobytes())
    chained = outputs(engine, cache, TOKENS, 40, hidden=rest, hidden_position=30)
    assert_same(engine, chained, fresh(engine, TOKENS))


def test_a_batch_gives_what_each_work_gives_alone(engine):
    def works():
        return [
            Work(engine.new_cache(WHOLE), TOKENS[:9], 0, samples=3, sampling=SEEDED),
            Work(engine.new_cache(FRONT), TOKENS[:20], 0, outputs=2),
            Work(engine.new_cache(BACK), [4], 0, ROW, samples=1, sampling=Sampling(seed=1)),
        ]

    together, alone = engine.run(works()), [engine.run([work])[0] for work in works()]
    assert [len(outcome.sampled) for outcome in together] == [3, 0, 1]
    assert [outcome.sampled for outcome in together] == [outcome.sampled for outcome in alone]
    assert_same(engine, together[1].hidden, alone[1].hidden)


def test_several_samples_equal_one_at_a_time(engine):
    cache = engine.new_cache(WHOLE)
    (several,) = engine.run([Work(cache, TOKENS[:12], 0, samples=12, sampling=SEEDED)])
    singles = [Work(cache, TOKENS[:end], end, samples=1, sampling=SEEDED) for end in range(1, 13)]
    assert several.sampled == [engine.run([work])[0].sampled[0] for work in singles]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bit_inputs_are_widened(engine, dtype):
    exact = np.arange(-64, 64, dtype=np.float32) / 16
    narrow = exact.astype("<f2") if dtype == "float16" else (exact.view(np.uint32) >> 16).astype("<u2")
    assert (to_float32(narrow) == exact).all()
    expected = fresh(engine, [1], BACK, hidden=Tensor("float32", (1, 128), exact.tobytes()))
    assert fresh(engine, [1], BACK, hidden=Tensor(dtype, (1, 128), narrow.tobytes())) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden": None}, "need hidden states"),
        ({"hidden": replace(ROW, dtype="int32")}, "dtype"),
        ({"hidden": replace(ROW, shape=(2, 64))}, "shape"),
        ({"hidden": replace(ROW, shape=(2, 128))}, "do not fill"),
        ({"hidden": replace(ROW, data=np.full(128, np.inf, np.float32).tobytes())}, "not finite"),
        ({"hidden_position": 1}, "do not cover"),
        ({"tokens": [1, 2]}, "do not cover"),
        ({"tokens": [TINY_VOCABULARY]}, "vocabulary"),
        ({"tokens": [-1], "hidden": None}, "vocabulary"),
        ({"tokens": [1] * 2049}, "context"),
        ({"tokens": [1, 2], "position": 1}, "gap"),
        ({"outputs": 2}, "cannot give"),
        ({"samples": 2}, "cannot give"),
    ],
)
def test_a_malformed_work_is_refused_before_its_batch_changes_anything(engine, change, message):
    cache = engine.new_cache(WHOLE)
    before = outputs(engine, cache, TOKENS[:3])
    with pytest.raises(ValueError, match=message):
        engine.run([Work(cache, [9], 0), replace(Work(engine.new_cache(BACK), [1], 0, ROW), **change)])
    assert outputs(engine, cache, TOKENS[:3], 3) == before


def test_misused_caches_are_refused(engine):
    cache = engine.new_cache(FRONT)
    with pytest.raises(ValueError, match="cannot sample"):
        engine.run([Work(cache, [1], 0, samples=1)])
    with pytest.raises(ValueError, match="share a cache"):
        engine.run([Work(cache, [1], 0)] * 2)
    with pytest.raises(ValueError, match="cannot copy"):
        engine.copy_prefix(cache, engine.new_cache(FRONT), 1)
    with pytest.raises(ValueError, match="not within"):
        engine.new_cache(Blocks(5, 7))


@pytest.mark.parametrize("stage", ["forward", "logits"])
def test_results_that_are_not_finite_raise_and_the_work_can_be_run_again(engine, monkeypatch, stage):
    work = Work(engine.new_cache(WHOLE), TOKENS[:5], 0, outputs=5, samples=1)
    healthy = getattr(engine._backend, stage)
    with monkeypatch.context() as patch:
        patch.setattr(engine._backend, stage, lambda rows: np.array(healthy(rows)) * np.nan)
        with pytest.raises(FloatingPointError, match="blocks 0:6" if stage == "forward" else "head"):
            engine.run([work])
    assert engine.run([work])[0].hidden == fresh(engine, TOKENS[:5])
