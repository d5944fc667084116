#include "base/halves.h"
#include "formats/matrix.h"

namespace peerd {

void pack_mxfp4(Matrix& matrix, const Slice& slice, const FormatRoutines&) {
  const std::byte* values = slice.values;
  for (Index row = slice.rows.first; row < slice.rows.end; ++row) {
    std::byte* lane = matrix.tile_of(row) + row % kLanes * kLaneColumns;
    for (Index block = 0; block < matrix.columns() / kMxColumns; ++block, values += kMxStoredBytes) {
      const std::uint16_t scale = mx_scale(read<std::uint8_t>(values));
      std::memcpy(matrix.scale_of(row, block), &scale, sizeof scale);
      for (Index line = 0; line < kMxLines; ++line, lane += kLineBytes) {
        const std::uint32_t codes = read<std::uint32_t>(values + 1 + line * sizeof codes);
        std::uint32_t word = 0;
        for (Index i = 0; i < kMxLineColumns; ++i) word |= (codes >> 4 * i & 15) << mx_shift(i);
        std::memcpy(lane, &word, sizeof word);
      }
    }
  }
}

}  // namespace peerd
