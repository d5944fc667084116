import struct
import tracemalloc

import gguf
import pytest
from hypothesis import given, strategies

from peerd.engine.files.gguf.header import contents_of, read_header
from peerd.protocol import limits
from peerd.protocol.errors import SetupError
from tests.protocol.seeded import seeded
from tests.tiny_gguf import save_tiny_gguf

F32, Q8_0, UINT32, STRING, ARRAY = 0, 8, 4, 8, 9


def parse(data, size=None):
    """With a `size`, zeros follow `data` up to it."""
    return read_header(
        lambda start, end: data[start:end].ljust(end - start, b"\0"), size or len(data), "FILE"
    )


def text(value):
    return struct.pack("<Q", len(value)) + value


def key(name, value):
    if isinstance(value, int):
        return text(name) + struct.pack("<II", UINT32, value)
    return text(name) + struct.pack("<I", STRING) + text(value)


def array(name, kind, count, values=b""):
    return text(name) + struct.pack("<IIQ", ARRAY, kind, count) + values


def tensor(name=b"t", shape=(32,), kind=F32, offset=0):
    return text(name) + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, offset)


def file(keys=(), tensors=(), counts=None, data=512):
    start = b"GGUF" + struct.pack("<IQQ", 3, *(counts or (len(tensors), len(keys))))
    return start + b"".join([*keys, *tensors]) + bytes(data)


def test_it_reads_what_the_gguf_package_reads(tmp_path):
    path = save_tiny_gguf(tmp_path / "tiny.gguf", "Q4_0")
    header, reference = parse(path.read_bytes()), gguf.GGUFReader(path)
    fields = {
        name: each.contents() for name, each in reference.fields.items() if not name.startswith("GGUF.")
    }
    assert header.metadata == fields
    assert contents_of([header]).kinds == {name: reference.fields[name].types[-1] for name in fields}
    assert header.tensors == {
        each.name: (each.tensor_type.name, tuple(each.shape[::-1]), 0, each.data_offset, each.n_bytes)
        for each in reference.tensors
    }


def test_every_kind_of_value_is_read_and_text_need_not_be_utf8():
    kinds = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
    keys = [array(code.encode(), kind, 2, struct.pack(f"<2{code}", 1, 0)) for kind, code in kinds.items()]
    metadata = parse(file([*keys, array(b"words", STRING, 2, text(b"\xff") + text(b""))])).metadata
    assert metadata == {code: [1, 0] for code in kinds.values()} | {"words": ["\udcff", ""]}


def test_the_alignment_places_the_tensors():
    header = parse(file([key(b"general.alignment", 256)], [tensor(offset=256)], data=1024))
    assert header.tensors["t"].offset == 512


BAD = {
    "is cut short or damaged: it has 0 bytes": b"",
    "cut short.*its header goes on": file([key(b"name", b"value")], data=0)[:-1],
    "cut short.*'t' ends at byte 192": file([], [tensor()], data=100),
    r"cut short.*'t' ends at byte [\d,]{40}": file([], [tensor(shape=(2**63, 2**63))]),
    "claims 1,099,511,627,776 tensors": file(counts=(2**40, 0)),
    "claims 5,000 keys": file(counts=(0, 5000)),
    "claims .* values": file([array(b"a", STRING, 2**62)]),
    "the key 'a' comes twice": file([key(b"a", 1)] * 2),
    "the tensor 't' comes twice": file([], [tensor(), tensor(offset=128)]),
    "unknown kind 9": file([array(b"a", ARRAY, 1)]),
    "'u' overlaps 't'": file([], [tensor(), tensor(b"u", offset=96)]),
    "not a multiple of 32": file([], [tensor(offset=4)]),
    "alignment is 0": file([key(b"general.alignment", 0)]),
    "alignment is '32'": file([key(b"general.alignment", b"32")]),
    "5 dimensions": file([], [tensor(shape=(1,) * 5)]),
    "not whole blocks of Q8_0": file([], [tensor(shape=(33,), kind=Q8_0)]),
    r"'\\x1b\[2J' in the unknown type 139": file([], [tensor(b"\x1b[2J", kind=139)]),
    "big-endian": b"GGUF" + struct.pack(">IQQ", 3, 0, 0),
    "version 4 of GGUF": b"GGUF" + struct.pack("<IQQ", 4, 0, 0),
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "GGML format": b"tjgg" + bytes(100),
    "not a GGUF file": bytes(100),
    "holds no weights": file(),
    "projector": file([key(b"general.architecture", b"clip")], [tensor()]),
    "LoRA adapter": file([key(b"general.type", b"adapter")], [tensor()]),
    "importance matrix": file([key(b"general.type", b"imatrix")], [tensor()]),
    "is part 2 of 3, but": file([key(b"split.no", 1), key(b"split.count", 3)], [tensor()]),
}


@pytest.mark.parametrize("cause", BAD)
def test_a_bad_file_is_refused_with_its_cause(cause):
    with pytest.raises(SetupError, match=f"^FILE .*{cause}"):
        contents_of([parse(BAD[cause])])


def part(number, name, *keys, tensors=2):
    place = [key(b"split.no", number), key(b"split.count", 2), key(b"split.tensors.count", tensors)]
    return parse(file([*place, *keys], [tensor(name)]))


def test_parts_must_belong_together():
    first = part(0, b"t", key(b"general.name", b"one"))
    assert [each.part for each in contents_of([first, part(1, b"u")]).tensors.values()] == [0, 1]
    for headers, cause in [
        ([first, part(0, b"u")], "is part 1 of 2, but its name makes it part 2"),
        ([first, part(1, b"t")], "an earlier part holds 't' too"),
        ([first, part(1, b"u", key(b"general.name", b"two"))], "general.name differs"),
        ([first, part(1, b"u", tensors=3)], "split.tensors.count differs"),
        ([part(0, b"t", tensors=3), part(1, b"u", tensors=3)], "hold 2 tensors, but should hold 3"),
    ]:
        with pytest.raises(SetupError, match=cause):
            contents_of(headers)


@pytest.mark.parametrize(
    "lie",
    [
        text(b"a") + struct.pack("<IQ", STRING, limits.GGUF_HEADER_BYTES),
        array(b"a", 0, limits.GGUF_VALUES + 1),
        array(b"a", STRING, limits.GGUF_VALUES + 1),
    ],
    ids=["a string", "numbers", "strings"],
)
def test_a_lie_in_a_huge_file_is_refused_before_memory_is_spent_on_it(lie):
    tracemalloc.start()
    try:
        with pytest.raises(SetupError, match="the limit is"):
            parse(file([lie]), size=2**40)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


SOUND = file(
    [
        key(b"general.type", b"model"),
        key(b"general.alignment", 32),
        key(b"split.count", 0),
        array(b"words", STRING, 2, text(b"one") + text(b"two")),
        array(b"scores", 6, 2, bytes(8)),
    ],
    [tensor(), tensor(b"u", (32, 2), Q8_0, 128), tensor(b"v", (2, 2, 2), F32, 224)],
    data=0,
)
SPLINTERS = strategies.binary(max_size=8) | strategies.sampled_from(
    [*(bytes([small]) for small in range(14)), *(struct.pack("<Q", 2**bits - 1) for bits in (20, 32, 63, 64))]
)


@seeded(500)
@given(
    strategies.lists(strategies.tuples(strategies.integers(0, len(SOUND)), SPLINTERS), max_size=3),
    strategies.just(len(SOUND) + 300) | strategies.integers(0, len(SOUND) + 300),
)
def test_a_damaged_header_is_refused_or_gives_tensors_that_lie_apart_within_the_file(damage, length):
    data = bytearray(SOUND + bytes(300))
    for offset, splinter in damage:
        data[offset : offset + len(splinter)] = splinter
    try:
        contents_of([header := parse(bytes(data[:length]))])
    except SetupError as refusal:
        assert str(refusal).isprintable() and (damage or length < len(data))
    else:
        bounds = [bound for piece in header.pieces for bound in (piece.offset, piece.end)]
        assert bounds == sorted(bounds) and bounds[-1] <= length
