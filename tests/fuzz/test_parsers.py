import random

import pytest

from tests.fuzz.targets import TARGETS

RUNS = 4000
# Deep nesting, false lengths, a timestamp, NaN, bad UTF-8, escapes and numbers too long to print.
SPLINTERS = [
    *(b"\x91" * 2000, b"[" * 2000, b"\xdd\x00\xff\xff\xff", b"\xdf\x00\xff\xff\xff", b"\xdb\xff\xff\xff\xff"),
    *(b"\xd7\xff" + b"\xff" * 8, b"\xcb\x7f\xf8" + bytes(6), b"\xcf" + b"\xff" * 8, b"\xed\xa0\x80"),
    *(b"\\u0000", b"\\n", b"9" * 5000, b"f" * 5000, b"1979-05-27", b"{a=1}", "٣²".encode()),
]


def mutate(dice, sample):
    data = bytearray(sample)
    for _ in range(dice.choice([1, 1, 2, 5])):
        start, other = dice.randint(0, len(data)), dice.randrange(len(sample))
        choices = [
            b"",
            dice.randbytes(1),
            dice.randbytes(4),
            sample[other : other + 8],
            dice.choice(SPLINTERS),
        ]
        data[start : start + dice.choice([0, 1, 1, 4, len(data)])] = dice.choice(choices)
    return bytes(data)


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_raises_only_the_typed_error(name):
    parse, typed_error, samples = TARGETS[name]
    for sample in samples:
        parse(sample)
    dice, refused = random.Random(name), 0
    for run in range(RUNS):
        data = mutate(dice, dice.choice(samples)) if run % 10 else dice.randbytes(dice.randrange(64))
        try:
            parse(data)
        except typed_error as refusal:
            assert str(refusal)
            refused += 1
        except Exception as error:
            error.add_note(f"input: {data!r}")
            raise
    assert RUNS // 4 < refused < RUNS, "the inputs should reach both outcomes"
