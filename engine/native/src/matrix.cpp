#include "matrix.h"

#include "arithmetic.h"
#include "variant.h"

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

void widen(Format format, const std::byte* values, Index count, float* out) {
  if (format == Format::kFloat32) {
    std::memcpy(out, values, count * sizeof(float));
  } else if (format == Format::kFloat16) {
    for (Index i = 0; i < count; ++i) out[i] = widen_float16(read<std::uint16_t>(values + 2 * i));
  } else {
    for (Index i = 0; i < count; ++i) out[i] = widen_bfloat16(read<std::uint16_t>(values + 2 * i));
  }
}

}  // namespace

Format format_named(std::string_view dtype) {
  if (dtype == "float32") return Format::kFloat32;
  if (dtype == "float16") return Format::kFloat16;
  if (dtype == "int8") return Format::kInt8;
  if (dtype == "int4") return Format::kInt4;
  require(dtype == "bfloat16", "unknown dtype");
  return Format::kBFloat16;
}

Matrix::Matrix(Format format, Index rows, Index columns)
    : format_(format), rows_(require_size(rows)), columns_(require_size(columns)), memory_(packed_bytes()) {
  memory_.prefer_huge_pages();
}

std::byte* Matrix::tile_of(Index row) const {
  return memory_.data() + row / kPanelRows * tile_bytes() + row % kPanelRows / kLanes * stream_bytes();
}

void Matrix::pack(Index first, Format source, const std::byte* values, Index bytes, const Variant& variant) {
  require(value_bits(source) >= 16 && (quantized() || source == format_), "the values have the wrong dtype");
  const Index value_bytes = value_bits(source) / 8, row_bytes = columns_ * value_bytes;
  require(bytes % row_bytes == 0, "the values are not whole rows");
  require(0 <= first && first <= rows_ - bytes / row_bytes, "the rows lie outside the matrix");
  const Index end = first + bytes / row_bytes;
  if (!quantized()) return pack_exact(first, end, values);

  const DefaultArithmetic arithmetic;
  const auto quantize = format_ == Format::kInt8 ? variant.quantize_int8 : variant.quantize_int4;
  for (Index row = first; row < end; ++row, values += row_bytes) {
    for (Index column = 0; column < columns_; column += kGroupColumns) {
      const Index count = std::min(kGroupColumns, columns_ - column);
      alignas(64) float floats[kGroupColumns];
      widen(source, values + column * value_bytes, count, floats);
      std::fill(floats + count, std::end(floats), 0.0f);
      WeightGroup weights;
      quantize(floats, weights);
      store_group(row, column / kGroupColumns, weights);
    }
  }
}

void Matrix::store_group(Index row, Index group, const WeightGroup& weights) {
  const Index quads = 8 / value_bits(format_), steps = kGroupColumns / kLaneColumns / quads;
  std::byte* lane = tile_of(row) + group * steps * kStepBytes + row % kLanes * kLaneColumns;
  for (Index step = 0; step < steps; ++step, lane += kStepBytes) {
    const std::uint8_t* codes = weights.codes + step * quads * kLaneColumns;
    std::uint32_t packed = read<std::uint32_t>(codes);
    if (quads == 2) packed |= read<std::uint32_t>(codes + kLaneColumns) << 4;
    std::memcpy(lane, &packed, sizeof packed);
  }
  std::memcpy(scale_of(row, group), &weights.scale, sizeof weights.scale);
}

void Matrix::pack_exact(Index first, Index end, const std::byte* values) {
  const Index row_bytes = columns_ * value_bits(format_) / 8;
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

void Matrix::read_row(Index row, float* out, const Variant& variant) const {
  if (quantized()) return read_quantized_row(row, out, variant);
  const std::byte* tile = tile_of(row);
  const Index lane = row % kLanes;
  for (Index column = 0; column < columns_; ++column) {
    const Index offset = format_ == Format::kBFloat16 ? column / 2 * kStepBytes + lane * 4 + column % 2 * 2
                                                      : (column * kLanes + lane) * value_bits(format_) / 8;
    widen(format_, tile + offset, 1, out + column);
  }
}

void Matrix::read_quantized_row(Index row, float* out, const Variant& variant) const {
  const std::byte* lane = tile_of(row) + row % kLanes * kLaneColumns;
  for (Index first = 0; first < columns_; first += kGroupColumns) {
    const float scale = widen_bfloat16(read<std::uint16_t>(scale_of(row, first / kGroupColumns)));
    float values[kGroupColumns];
    for (Index i = 0; i < kGroupColumns; ++i) {
      const std::byte code = lane[(first + i) / kLaneColumns * kStepBytes + i % kLaneColumns];
      values[i] = scale * float(int(code) - kInt8Bias);
    }
    variant.rotate_back(values);
    std::copy_n(values, std::min(kGroupColumns, columns_ - first), out + first);
  }
}

}  // namespace peerd
