// A weight matrix, repacked for multiplication.
#pragma once

#include <cstdint>
#include <string_view>

#include "mapping.h"

namespace peerd {

// A tile is a series of steps, each one cache line that holds the next columns of all its rows.
enum class Format {
  kFloat32,   // one column
  kFloat16,   // one column, then the next
  kBFloat16,  // two columns, as the low and high halves of each lane: a shift or a mask widens them
};
constexpr Index kStepBytes = 64;

Format format_named(std::string_view dtype);

class Matrix {
 public:
  // All zeros, and so is the padding up to whole panels and whole steps.
  Matrix(Format format, Index rows, Index columns);

  // Stores whole row-major rows of a checkpoint's values, from row `first` on.
  void pack(Index first, const std::byte* values, Index bytes);
  void read_row(Index row, float* out) const;

  Format format() const { return format_; }
  Index rows() const { return rows_; }
  Index columns() const { return columns_; }
  Index panels() const { return divide_up(rows_, kPanelRows); }
  Index steps() const { return divide_up(columns_ * value_bytes(), 4); }

  // Each of a panel's tiles is followed in memory by the same tile of the next panel. A thread that
  // takes panels in order thus reads kPanelTiles distant, unbroken streams, which is faster than one.
  Index tile_bytes() const { return steps() * kStepBytes; }
  Index stream_bytes() const { return panels() * tile_bytes(); }
  const std::byte* panel(Index index) const { return memory_.data() + index * tile_bytes(); }

 private:
  Index value_bytes() const { return format_ == Format::kFloat32 ? 4 : 2; }
  std::byte* tile_of(Index row) const;

  Format format_;
  Index rows_, columns_;
  Mapping<std::byte> memory_;
};

}  // namespace peerd
