#include <algorithm>

#include "base/halves.h"
#include "formats/matrix.h"

namespace peerd {
namespace {

void store_group(Matrix& matrix, Index row, Index group, const WeightGroup& weights) {
  const Index lines = matrix.format().lines, quads = kGroupColumns / kLaneColumns / lines;
  std::byte* lane = matrix.tile_of(row) + group * lines * kLineBytes + row % kLanes * kLaneColumns;
  for (Index line = 0; line < lines; ++line, lane += kLineBytes) {
    const std::uint8_t* codes = weights.codes + line * quads * kLaneColumns;
    std::uint32_t packed = read<std::uint32_t>(codes);
    if (quads == 2) packed |= read<std::uint32_t>(codes + kLaneColumns) << 4;
    std::memcpy(lane, &packed, sizeof packed);
  }
  std::memcpy(matrix.scale_of(row, group), &weights.scale, sizeof weights.scale);
}

}  // namespace

void pack_quantized(Matrix& matrix, const Slice& slice, const FormatRoutines& routines) {
  const std::byte* values = slice.values;
  for (Index row = slice.rows.first; row < slice.rows.end; ++row) {
    for (Index column = 0; column < matrix.columns(); column += kGroupColumns) {
      const Index count = std::min(kGroupColumns, matrix.columns() - column);
      alignas(64) float floats[kGroupColumns];
      slice.format.widen(values, count, floats);
      std::fill(floats + count, std::end(floats), 0.0f);
      WeightGroup weights;
      routines.quantize(floats, weights);
      store_group(matrix, row, column / kGroupColumns, weights);
      values += count * slice.format.value_bytes;
    }
  }
}

}  // namespace peerd
