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
    : format_(format),
      rows_(require_size(rows)),
      columns_(require_size(columns)),
      memory_(packed_bytes()),
      strays_(format == Format::kBFloat16 ? panels() : 0) {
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
  if (format_ == Format::kBFloat16) return pack_compact(first, end, values);
  if (!quantized()) return pack_plain(first, end, values);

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

void Matrix::pack_plain(Index first, Index end, const std::byte* values) {
  const Index value_bytes = value_bits(format_) / 8, row_bytes = columns_ * value_bytes;
  for (Index row = first; row < end;) {
    const Index lane = row % kLanes, count = std::min(kLanes - lane, end - row);
    const auto copy = format_ == Format::kFloat16 ? transpose<2> : transpose<4>;
    copy(values, row_bytes, count, columns_, tile_of(row) + lane * value_bytes);
    row += count;
    values += count * row_bytes;
  }
}

void Matrix::pack_compact(Index first, Index end, const std::byte* values) {
  std::vector<std::uint16_t> codes(round_up(columns_, kBundleColumns));
  for (Index row = first; row < end; first = row) {
    const Index panel_end = std::min(end, round_up(first + 1, kPanelRows));
    std::vector<Stray> strays;
    for (; row < panel_end; ++row, values += 2 * columns_) {
      const std::uint16_t scale = encode_row(values, columns_, row % kPanelRows, codes.data(), strays);
      std::memcpy(scale_of(row, 0), &scale, sizeof scale);
      std::byte* lane = tile_of(row) + row % kLanes * 4;
      for (Index column = 0; column < columns_; column += kBundleColumns) {
        for (std::uint32_t word : Bundle::of(&codes[column]).words) {
          std::memcpy(std::exchange(lane, lane + kStepBytes), &word, sizeof word);
        }
      }
    }
    replace_strays(first, row, strays);
  }
}

// For some rows of one panel.
void Matrix::replace_strays(Index first, Index end, const std::vector<Stray>& strays) {
  const std::lock_guard lock(strays_mutex_);
  std::vector<Stray>& all = strays_[first / kPanelRows];
  const Index top = first - first % kPanelRows;
  const auto replaced = [&](const Stray& stray) { return first <= top + stray.row && top + stray.row < end; };
  all.erase(std::remove_if(all.begin(), all.end(), replaced), all.end());
  all.reserve(all.size() + strays.size());
  all.insert(all.end(), strays.begin(), strays.end());
  std::sort(all.begin(), all.end(), [](const Stray& a, const Stray& b) { return a.column < b.column; });
}

Strays Matrix::strays_between(Index panel, Index first_column, Index end_column) const {
  const std::vector<Stray>& all = strays_[panel];
  const auto from = [&](Index column) {
    const auto earlier = [&](const Stray& stray) { return stray.column < column; };
    return std::partition_point(all.data(), all.data() + all.size(), earlier);
  };
  return {from(first_column), from(end_column)};
}

void Matrix::read_row(Index row, float* out, const Variant& variant) const {
  if (quantized()) return read_quantized_row(row, out, variant);
  if (format_ == Format::kBFloat16) return read_compact_row(row, out);
  const std::byte* tile = tile_of(row);
  for (Index column = 0; column < columns_; ++column) {
    widen(format_, tile + (column * kLanes + row % kLanes) * value_bits(format_) / 8, 1, out + column);
  }
}

void Matrix::read_compact_row(Index row, float* out) const {
  const std::byte* lane = tile_of(row) + row % kLanes * 4;
  const float scale = widen_bfloat16(read<std::uint16_t>(scale_of(row, 0)));
  for (Index first = 0; first < columns_; first += kBundleColumns) {
    Bundle bundle;
    for (std::uint32_t& word : bundle.words)
      word = read<std::uint32_t>(std::exchange(lane, lane + kStepBytes));
    for (Index i = 0; i < std::min(kBundleColumns, columns_ - first); ++i) {
      out[first + i] = widen_bfloat16(bundle.code(i)) * kCodeGain * scale;
    }
  }
  for (const Stray& stray : strays(row / kPanelRows)) {
    if (stray.row == row % kPanelRows) out[stray.column] = widen_bfloat16(stray.value);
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
