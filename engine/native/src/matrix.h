// A weight matrix, repacked for multiplication.
#pragma once

#include <cstdint>
#include <mutex>
#include <string_view>
#include <vector>

#include "compact.h"
#include "mapping.h"
#include "quantized.h"

namespace peerd {

// A tile is a series of steps, each one cache line that holds the next columns of all its rows.
enum class Format {
  kFloat32,   // one column
  kFloat16,   // one column, then the next
  kBFloat16,  // in each lane, one of the three words of a bundle of eight columns
  kInt8,      // four columns, as the bytes of each lane
  kInt4,      // eight columns: four in the low halves of each lane's bytes, then four in the high halves
};
constexpr Index kStepBytes = 64;

Format format_named(std::string_view dtype);

// As a checkpoint holds them, so 16 for bfloat16.
constexpr Index value_bits(Format format) {
  return format == Format::kFloat32 ? 32 : format == Format::kInt8 ? 8 : format == Format::kInt4 ? 4 : 16;
}

struct Variant;

struct Strays {
  const Stray *first, *last;
  const Stray* begin() const { return first; }
  const Stray* end() const { return last; }
};

class Matrix {
 public:
  // All zeros, and so is the padding up to whole panels and whole steps.
  Matrix(Format format, Index rows, Index columns);

  // Stores whole row-major rows of a checkpoint's values, from row `first` on. Their format must be the
  // matrix's own, unless that is quantised. Threads may pack different rows at once.
  void pack(Index first, Format source, const std::byte* values, Index bytes, const Variant& variant);
  // Not for int4.
  void read_row(Index row, float* out, const Variant& variant) const;

  // The matrix as it lies in memory, which is the same on every machine.
  Index packed_bytes() const { return scale_offset(panels() * kPanelRows, 0); }
  std::byte* packed(Index offset, Index bytes) {
    require(quantized(), "only a quantised matrix is whole in its packed bytes");
    require(0 <= offset && offset <= packed_bytes() - bytes, "the bytes lie outside the packed matrix");
    return memory_.data() + offset;
  }

  Format format() const { return format_; }
  bool quantized() const { return format_ == Format::kInt8 || format_ == Format::kInt4; }
  Index rows() const { return rows_; }
  Index columns() const { return columns_; }
  Index panels() const { return divide_up(rows_, kPanelRows); }
  Index groups() const { return divide_up(columns_, kGroupColumns); }
  Index scale_groups() const { return quantized() ? groups() : format_ == Format::kBFloat16 ? 1 : 0; }
  Index steps() const {
    if (format_ == Format::kBFloat16) return divide_up(columns_, kBundleColumns) * kBundleWords;
    return divide_up((quantized() ? groups() * kGroupColumns : columns_) * value_bits(format_), 32);
  }

  // Each of a panel's tiles is followed in memory by the same tile of the next panel. A thread that
  // takes panels in order thus reads kPanelTiles distant, unbroken streams, which is faster than one.
  Index tile_bytes() const { return steps() * kStepBytes; }
  Index stream_bytes() const { return panels() * tile_bytes(); }
  const std::byte* panel(Index index) const { return memory_.data() + index * tile_bytes(); }
  // Any scales follow the tiles, as [panel][group][row].
  const std::byte* scales(Index panel) const { return scale_of(panel * kPanelRows, 0); }
  std::byte* scale_of(Index row, Index group) const { return memory_.data() + scale_offset(row, group); }
  // Those of a bfloat16 matrix, in the order of their columns.
  const std::vector<Stray>& strays(Index panel) const { return strays_[panel]; }
  Strays strays_between(Index panel, Index first_column, Index end_column) const;

 private:
  std::byte* tile_of(Index row) const;
  Index scale_offset(Index row, Index group) const {
    const Index index = (row / kPanelRows * scale_groups() + group) * kPanelRows + row % kPanelRows;
    return kPanelTiles * stream_bytes() + index * sizeof(WeightGroup::scale);
  }
  void pack_plain(Index first, Index end, const std::byte* values);
  void pack_compact(Index first, Index end, const std::byte* values);
  void replace_strays(Index first, Index end, const std::vector<Stray>& strays);
  void read_compact_row(Index row, float* out) const;
  void store_group(Index row, Index group, const WeightGroup& weights);
  void read_quantized_row(Index row, float* out, const Variant& variant) const;

  Format format_;
  Index rows_, columns_;
  Mapping<std::byte> memory_;
  std::vector<std::vector<Stray>> strays_;
  std::mutex strays_mutex_;  // for packing
};

}  // namespace peerd
