#include "formats/matrix.h"

#include <algorithm>

#include "base/arithmetic.h"

namespace peerd {

Matrix::Matrix(const Format& format, Index rows, Index columns)
    : Tiling(format, rows, columns), memory_(packed_bytes()), strays_(panels()) {
  memory_.prefer_huge_pages();
}

void Matrix::pack(Index first, const Format& source, Array<const std::byte> values,
                  const FormatRoutines& routines) {
  require(format().made_from(source), "the values have the wrong dtype");
  const Index row_bytes = columns() / source.value_columns * source.value_bytes,
              count = values.size / row_bytes;
  require(values.size % row_bytes == 0, "the values are not whole rows");
  require(0 <= first && first <= rows() - count, "the rows lie outside the matrix");
  const DefaultArithmetic arithmetic;
  format().pack(*this, {source, {first, first + count}, values.data}, routines);
}

// A row shares its cache lines with the rest of its tile, so unpacking them all costs little more.
void Matrix::read_row(Index row, float* out, const FormatRoutines& routines) const {
  alignas(64) float floats[kLanes * kGroupColumns];
  const Grid tile{floats, kGroupColumns};
  for (Index first = 0; first < columns(); first += kGroupColumns) {
    routines.unpack(*this, row - row % kLanes, first / kGroupColumns, tile);
    std::copy_n(tile[row % kLanes], std::min(kGroupColumns, columns() - first), out + first);
  }
}

std::byte* Matrix::packed(Index offset, Index bytes) {
  require(format().pack != pack_compact, "a bfloat16 matrix is not whole in its packed bytes");
  require(0 <= offset && offset <= packed_bytes() - bytes, "the bytes lie outside the packed matrix");
  return memory_.data() + offset;
}

Array<const Stray> Matrix::strays_between(Index panel, Range columns) const {
  const std::vector<Stray>& all = strays_[panel];
  const auto from = [&](Index column) {
    const auto earlier = [&](const Stray& stray) { return stray.column < column; };
    return std::partition_point(all.data(), all.data() + all.size(), earlier);
  };
  const Stray* first = from(columns.first);
  return {first, from(columns.end) - first};
}

void Matrix::replace_strays(Range rows, const std::vector<Stray>& strays) {
  const std::lock_guard lock(strays_mutex_);
  std::vector<Stray>& all = strays_[rows.first / kPanelRows];
  const Index top = rows.first - rows.first % kPanelRows;
  const auto replaced = [&](const Stray& stray) {
    return rows.first <= top + stray.row && top + stray.row < rows.end;
  };
  all.erase(std::remove_if(all.begin(), all.end(), replaced), all.end());
  all.reserve(all.size() + strays.size());
  all.insert(all.end(), strays.begin(), strays.end());
  std::sort(all.begin(), all.end(), [](const Stray& a, const Stray& b) { return a.column < b.column; });
}

}  // namespace peerd
