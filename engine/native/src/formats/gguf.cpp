// How each of GGUF's types lies in a file.
#include "base/halves.h"
#include "formats/matrix.h"

namespace peerd {
namespace {

using Quad = std::uint32_t;

constexpr Quad in_each_byte(Quad value) { return value * 0x01010101; }

// A block in the file.
struct Stored {
  const std::byte* bytes;

  std::uint16_t half(Index at) const { return read<std::uint16_t>(bytes + at); }
  // Some bits of each of the four bytes that are `quad` quads after `at`.
  Quad bits(Index at, Index quad, Index shift, int count) const {
    return read<Quad>(bytes + at + quad * kLaneColumns) >> shift & in_each_byte((1 << count) - 1);
  }
  // From a stretch of bytes whose lowest bits come first, then the next bits of the same bytes.
  Quad layered(Index at, Index stretch_bytes, int count, Index quad) const {
    const Index width = stretch_bytes / kLaneColumns, layers = 8 / count;
    return bits(at, quad / (width * layers) * width + quad % width, quad / width % layers * count, count);
  }
};

// Each of the four lowest fields of `fields` in a byte of its own.
constexpr Quad spread(Quad fields, int bits) {
  Quad quad = 0;
  for (int i = 0; i < kLaneColumns; ++i) quad |= (fields >> i * bits & ((1 << bits) - 1)) << 8 * i;
  return quad;
}

// For a type: its steps, and each quad of its codes and of its factors.
template <const GgufType& kType>
struct Block;

template <Index kAt>
struct StepsAt : Stored {
  std::uint16_t step(Index index) const { return half(kAt + 2 * index); }
};

template <Index kAt>
struct FourBits : StepsAt<0> {
  Quad codes(Index quad) const { return layered(kAt, 16, 4, quad); }
};

template <Index kAt>
struct FiveBits : StepsAt<0> {
  Quad codes(Index quad) const {
    return layered(kAt + 4, 16, 4, quad) | spread(read<Quad>(bytes + kAt) >> 4 * quad, 1) << 4;
  }
};

// Four scales and four minimums lie whole, and the rest in what those leave free.
struct SixBitFactors : StepsAt<0> {
  Quad factors(Index quad) const {
    const Index minimums = quad / 2;
    return quad % 2 ? bits(12, 0, 4 * minimums, 4) | bits(4, minimums, 6, 2) << 4 : bits(4, minimums, 0, 6);
  }
};

template <>
struct Block<kQ4_0> : FourBits<2> {};
template <>
struct Block<kQ4_1> : FourBits<4> {};
template <>
struct Block<kQ5_0> : FiveBits<2> {};
template <>
struct Block<kQ5_1> : FiveBits<4> {};
template <>
struct Block<kIq4Nl> : FourBits<2> {};

template <>
struct Block<kQ8_0> : StepsAt<0> {
  Quad codes(Index quad) const { return bits(2, quad, 0, 8) ^ in_each_byte(0x80); }
};

template <>
struct Block<kMxfp4> : FourBits<1> {
  std::uint16_t step(Index) const { return mx_scale(read<std::uint8_t>(bytes)); }
};

template <>
struct Block<kQ2K> : StepsAt<80> {
  Quad factors(Index quad) const { return layered(0, 16, 4, quad); }
  Quad codes(Index quad) const { return layered(16, 32, 2, quad); }
};

template <>
struct Block<kQ3K> : StepsAt<108> {
  Quad factors(Index quad) const { return layered(96, 8, 4, quad) | layered(104, 4, 2, quad) << 4; }
  Quad codes(Index quad) const { return layered(32, 32, 2, quad) | layered(0, 32, 1, quad) << 2; }
};

template <>
struct Block<kQ4K> : SixBitFactors {
  Quad codes(Index quad) const { return layered(16, 32, 4, quad); }
};

template <>
struct Block<kQ5K> : SixBitFactors {
  Quad codes(Index quad) const { return layered(48, 32, 4, quad) | layered(16, 32, 1, quad) << 4; }
};

template <>
struct Block<kQ6K> : StepsAt<208> {
  Quad factors(Index quad) const { return bits(192, quad, 0, 8) ^ in_each_byte(0x80); }
  Quad codes(Index quad) const { return layered(0, 64, 4, quad) | layered(128, 32, 2, quad) << 4; }
};

template <>
struct Block<kIq4Xs> : FourBits<8> {
  Quad factors(Index quad) const {
    return spread(half(4 + 2 * quad), 4) | spread(half(2) >> 8 * quad, 2) << 4;
  }
};

// Fills `kLines` lines of a lane, and returns the next.
template <int kBits, Index kLines, typename Source>
[[gnu::always_inline]] inline std::byte* store_quads(std::byte* lane, const Source& source) {
#pragma GCC unroll 64
  for (Index line = 0; line < kLines; ++line, lane += kLineBytes) {
    Quad packed = 0;
#pragma GCC unroll 4
    for (Index quad = line * 8 / kBits; quad * kBits < (line + 1) * 8; ++quad) {
      const int shift = quad * kBits - line * 8;
      packed |= shift < 0 ? source(quad) >> -shift & in_each_byte(0xff >> -shift)
                          : source(quad) << shift & in_each_byte(0xff << shift & 0xff);
    }
    std::memcpy(lane, &packed, sizeof packed);
  }
  return lane;
}

template <const GgufType& kType>
[[gnu::flatten]] void store_block(Block<kType> block, const Matrix& matrix, Index row, Index index) {
  for (Index i = 0; i < kType.steps(); ++i) {
    const std::uint16_t step = block.step(i);
    std::memcpy(matrix.scale_of(row, index * kType.steps() + i), &step, sizeof step);
  }
  std::byte* lane = matrix.tile_of(row) + index * kType.lines() * kLineBytes + row % kLanes * kLaneColumns;
  if constexpr (kType.factor_bits) {
    lane = store_quads<kType.factor_bits, kType.factor_lines()>(
        lane, [&](Index quad) { return block.factors(quad); });
  }
  store_quads<kType.code_bits, kType.lines() - kType.factor_lines()>(
      lane, [&](Index quad) { return block.codes(quad); });
}

}  // namespace

template <const GgufType& kType>
void pack_gguf(Matrix& matrix, const Slice& slice, const FormatRoutines&) {
  const Index blocks = matrix.columns() / kType.columns;
  // A tile's rows take turns, so that each line is filled while it is in the processor's cache.
  for (Index first = slice.rows.first, end; first < slice.rows.end; first = end) {
    end = std::min(slice.rows.end, round_up(first + 1, kLanes));
    for (Index index = 0; index < blocks; ++index) {
      for (Index row = first; row < end; ++row) {
        Block<kType> block;
        block.bytes = slice.values + ((row - slice.rows.first) * blocks + index) * kType.bytes;
        store_block(block, matrix, row, index);
      }
    }
  }
}

#define PEERD_PACK(name, type) template void pack_gguf<type>(Matrix&, const Slice&, const FormatRoutines&);
PEERD_GGUF_TYPES(PEERD_PACK)

}  // namespace peerd
