// Rows of floats, and the memory that they are cut from.
#pragma once

#include "base/common.h"

namespace peerd {

// Rows of floats that belong to someone else, mostly one for each token.
struct Grid {
  float* data;
  Index stride;

  // Room for whole panels, and a line more so that rows do not share the same cache sets.
  static constexpr Index stride_for(Index columns) { return round_up(columns, kPanelRows) + kLanes; }

  float* operator[](Index row) const { return data + row * stride; }
  Grid from_row(Index row) const { return {data + row * stride, stride}; }
  Grid from_column(Index column) const { return {data + column, stride}; }
};

// Hands out memory in turn, which may hold anything. One without memory only counts.
class Arena {
 public:
  Arena(float* memory, Index rows) : memory_(memory), rows_(rows) {}

  Grid grid(Index columns) { return grid(rows_, columns); }
  Grid grid(Index rows, Index columns) {
    return {array<float>(rows * Grid::stride_for(columns)), Grid::stride_for(columns)};
  }
  template <typename T>
  T* array(Index count) {
    float* start = memory_ ? memory_ + used_ : nullptr;
    used_ += round_up(count * sizeof(T), kLineBytes) / sizeof(float);
    return reinterpret_cast<T*>(start);
  }

  // How many floats `take(arena)` takes for this many rows.
  template <typename Take>
  static Index floats_for(Index rows, const Take& take) {
    Arena arena(nullptr, rows);
    take(arena);
    return arena.used_;
  }

 private:
  float* memory_;
  Index rows_, used_ = 0;
};

}  // namespace peerd
