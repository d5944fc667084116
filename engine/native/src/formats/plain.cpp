// Values as checkpoints hold them: widening them, and packing float32 and float16 unchanged.
#include <algorithm>

#include "base/halves.h"
#include "formats/matrix.h"

namespace peerd {
namespace {

// Copies `count` rows into the lanes from `tile` on.
template <Index kValueBytes>
void transpose(const std::byte* rows, Index count, Index columns, std::byte* tile) {
  for (Index column = 0; column < columns; ++column) {
    for (Index row = 0; row < count; ++row) {
      std::memcpy(tile + (column * kLanes + row) * kValueBytes, rows + (row * columns + column) * kValueBytes,
                  kValueBytes);
    }
  }
}

}  // namespace

void widen_float32s(const std::byte* values, Index count, float* out) {
  std::memcpy(out, values, count * sizeof(float));
}

void widen_float16s(const std::byte* values, Index count, float* out) {
  for (Index i = 0; i < count; ++i) out[i] = widen_float16(read<std::uint16_t>(values + 2 * i));
}

void widen_bfloat16s(const std::byte* values, Index count, float* out) {
  for (Index i = 0; i < count; ++i) out[i] = widen_bfloat16(read<std::uint16_t>(values + 2 * i));
}

void pack_plain(Matrix& matrix, const Slice& slice, const FormatRoutines& routines) {
  const Index value_bytes = slice.format.value_bytes;
  if (&slice.format != &matrix.format()) {
    std::vector<float> floats((slice.rows.end - slice.rows.first) * matrix.columns());
    slice.format.widen(slice.values, floats.size(), floats.data());
    const auto* widened = reinterpret_cast<const std::byte*>(floats.data());
    return pack_plain(matrix, {matrix.format(), slice.rows, widened}, routines);
  }
  const auto copy = value_bytes == 2 ? transpose<2> : transpose<4>;
  const std::byte* values = slice.values;
  for (Index row = slice.rows.first; row < slice.rows.end;) {
    const Index lane = row % kLanes, count = std::min(kLanes - lane, slice.rows.end - row);
    copy(values, count, matrix.columns(), matrix.tile_of(row) + lane * value_bytes);
    row += count;
    values += count * matrix.columns() * value_bytes;
  }
}

}  // namespace peerd
