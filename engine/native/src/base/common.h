// Sizes that shape the memory layout and the arithmetic, and the helpers used everywhere.
#pragma once

#include <cstddef>
#include <stdexcept>

namespace peerd {

using Index = std::ptrdiff_t;

struct Range {
  Index first, end;
};

// An array that belongs to someone else.
template <typename T>
struct Array {
  T* data;
  Index size;

  T* begin() const { return data; }
  T* end() const { return data + size; }
};

constexpr Index kLineBytes = 64;  // of the processor's cache
// Arithmetic is defined on this many lanes, however wide the processor's registers are.
constexpr Index kLanes = 16;
// A tile is kLanes rows of a matrix, one to a lane. A panel is the tiles that one task multiplies.
constexpr Index kPanelTiles = 4;
constexpr Index kPanelRows = kPanelTiles * kLanes;
// The cache grows by this many positions.
constexpr Index kPagePositions = 64;
// Attention takes a softmax over each chunk of positions, then merges the chunks in order.
constexpr Index kChunkPositions = 4 * kPagePositions;
// A prompt chunk and some decoding sessions fit in one pass, and its activations stay near the cores.
constexpr Index kPassTokens = 192;
// Bounds every dimension and position, so that products cannot overflow and positions are exact floats.
constexpr Index kLargestSize = Index{1} << 24;

constexpr Index divide_up(Index value, Index divisor) { return (value + divisor - 1) / divisor; }
constexpr Index round_up(Index value, Index multiple) { return divide_up(value, multiple) * multiple; }

// The size of the next pass, such that the last is not left with a few tokens.
constexpr Index next_pass(Index tokens) { return divide_up(tokens, divide_up(tokens, kPassTokens)); }

// Checks what a caller passed in. Python sees a ValueError.
inline void require(bool condition, const char* complaint) {
  if (!condition) throw std::invalid_argument(complaint);
}

inline Index require_size(Index size) {
  require(0 < size && size <= kLargestSize, "a size is out of range");
  return size;
}

}  // namespace peerd
