#include "matrix.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace peerd {
namespace {

// Copies `count` rows of `units` units each into the lanes from `tile` on.
template <Index kUnitBytes>
void transpose(const std::byte* rows, Index row_bytes, Index count, Index units, std::byte* tile) {
  for (Index unit = 0; unit < units; ++unit) {
    for (Index row = 0; row < count; ++row) {
      std::memcpy(tile + (unit * kLanes + row) * kUnitBytes, rows + row * row_bytes + unit * kUnitBytes,
                  kUnitBytes);
    }
  }
}

template <typename T>
T read(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

float widen_bfloat16(std::uint16_t half) {
  const std::uint32_t bits = std::uint32_t{half} << 16;
  return read<float>(&bits);
}

float widen_float16(std::uint16_t half) {
  const std::uint32_t bits = (half & 0x7fffu) << 13;
  float magnitude = read<float>(&bits) * 0x1p112f;
  if ((half & 0x7c00) == 0x7c00) magnitude = half & 0x3ff ? NAN : INFINITY;
  return half & 0x8000 ? -magnitude : magnitude;
}

}  // namespace

Format format_named(std::string_view dtype) {
  if (dtype == "float32") return Format::kFloat32;
  if (dtype == "float16") return Format::kFloat16;
  require(dtype == "bfloat16", "unknown dtype");
  return Format::kBFloat16;
}

Matrix::Matrix(Format format, Index rows, Index columns)
    : format_(format),
      rows_(require_size(rows)),
      columns_(require_size(columns)),
      memory_(kPanelTiles * stream_bytes()) {
  memory_.prefer_huge_pages();
}

std::byte* Matrix::tile_of(Index row) const {
  return memory_.data() + row / kPanelRows * tile_bytes() + row % kPanelRows / kLanes * stream_bytes();
}

void Matrix::pack(Index first, const std::byte* values, Index bytes) {
  const Index row_bytes = columns_ * value_bytes();
  require(bytes % row_bytes == 0, "the values are not whole rows");
  require(0 <= first && first <= rows_ - bytes / row_bytes, "the rows lie outside the matrix");
  const Index end = first + bytes / row_bytes;
  for (Index row = first; row < end;) {
    const Index lane = row % kLanes, count = std::min(kLanes - lane, end - row);
    if (format_ == Format::kFloat16) {
      transpose<2>(values, row_bytes, count, columns_, tile_of(row) + lane * 2);
    } else {
      std::byte* lanes = tile_of(row) + lane * 4;
      transpose<4>(values, row_bytes, count, row_bytes / 4, lanes);
      // An odd last column has no partner.
      for (Index i = 0; row_bytes % 4 && i < count; ++i) {
        std::memcpy(lanes + row_bytes / 4 * kStepBytes + i * 4, values + (i + 1) * row_bytes - 2, 2);
      }
    }
    row += count;
    values += count * row_bytes;
  }
}

void Matrix::read_row(Index row, float* out) const {
  const std::byte* tile = tile_of(row);
  const Index lane = row % kLanes;
  for (Index column = 0; column < columns_; ++column) {
    switch (format_) {
      case Format::kFloat32:
        out[column] = read<float>(tile + (column * kLanes + lane) * 4);
        break;
      case Format::kFloat16:
        out[column] = widen_float16(read<std::uint16_t>(tile + (column * kLanes + lane) * 2));
        break;
      case Format::kBFloat16:
        out[column] =
            widen_bfloat16(read<std::uint16_t>(tile + column / 2 * kStepBytes + lane * 4 + column % 2 * 2));
        break;
    }
  }
}

}  // namespace peerd
