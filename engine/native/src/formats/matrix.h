// A weight matrix in any format, repacked for multiplication.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "base/mapping.h"
#include "formats/format.h"

namespace peerd {

// Where a matrix's tiles and scales lie. It is the same on every machine.
class Tiling {
 public:
  Tiling(const Format& format, Index rows, Index columns)
      : format_(format),
        rows_(require_size(rows)),
        columns_(require_size(columns)),
        lines_(divide_up(columns, format.columns) * format.lines),
        row_scales_(format.scale_columns ? divide_up(columns, format.scale_columns) * format.scales : 0) {
    require(columns % format.value_columns == 0, "the columns are not whole blocks");
  }

  const Format& format() const { return format_; }
  Index rows() const { return rows_; }
  Index columns() const { return columns_; }
  Index panels() const { return divide_up(rows_, kPanelRows); }
  Index groups() const { return divide_up(columns_, kGroupColumns); }
  Index lines() const { return lines_; }  // of a tile

  // Each of a panel's tiles is followed in memory by the same tile of the next panel. A thread that
  // takes panels in order thus reads kPanelTiles distant, unbroken streams, which is faster than one.
  Index tile_bytes() const { return lines_ * kLineBytes; }
  Index stream_bytes() const { return panels() * tile_bytes(); }
  // It leaves out the strays, which depend on the weights.
  Index packed_bytes() const { return scale_offset(panels() * kPanelRows, 0); }

 protected:
  // Any scales follow the tiles, as [panel][scale][row].
  Index scale_offset(Index row, Index scale) const {
    const Index index = (row / kPanelRows * row_scales_ + scale) * kPanelRows + row % kPanelRows;
    return kPanelTiles * stream_bytes() + index * sizeof(WeightGroup::scale);
  }

 private:
  const Format& format_;
  Index rows_, columns_, lines_, row_scales_;
};

class Matrix : public Tiling {
 public:
  // All zeros, and so is the padding up to whole panels and whole lines.
  Matrix(const Format& format, Index rows, Index columns);

  // Stores whole row-major rows of a checkpoint's values, from row `first` on. Their format must be the
  // matrix's own, unless that is quantised or float32. Threads may pack different rows at once.
  void pack(Index first, const Format& source, Array<const std::byte> values, const FormatRoutines& routines);
  void read_row(Index row, float* out, const FormatRoutines& routines) const;
  // Some of the packed bytes, to save or restore them.
  std::byte* packed(Index offset, Index bytes);

  const std::byte* panel(Index index) const { return memory_.data() + index * tile_bytes(); }
  std::byte* tile_of(Index row) const {
    return memory_.data() + row / kPanelRows * tile_bytes() + row % kPanelRows / kLanes * stream_bytes();
  }
  const std::byte* scales(Index panel) const { return scale_of(panel * kPanelRows, 0); }
  std::byte* scale_of(Index row, Index scale) const { return memory_.data() + scale_offset(row, scale); }

  // The weights that the format has no code for, in the order of their columns.
  const std::vector<Stray>& strays(Index panel) const { return strays_[panel]; }
  Array<const Stray> strays_between(Index panel, Range columns) const;
  // For some rows of one panel.
  void replace_strays(Range rows, const std::vector<Stray>& strays);

 private:
  Mapping<std::byte> memory_;
  std::vector<std::vector<Stray>> strays_;
  std::mutex strays_mutex_;  // for packing
};

using SharedMatrix = std::shared_ptr<const Matrix>;

}  // namespace peerd
