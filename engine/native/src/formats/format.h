// The table of weight formats. A matrix is a series of tiles, and a tile a series of cache lines that each
// hold the next columns of all its rows. A format says what those lines hold.
#pragma once

#include <iterator>
#include <string_view>

#include "base/grid.h"
#include "formats/compact.h"
#include "formats/gguf.h"
#include "formats/mxfp4.h"
#include "formats/quantized.h"

namespace peerd {

class Matrix;
struct Format;

// The forms in which products take their inputs. They are bits, since a span may need several.
enum InputForm : unsigned { kPlain = 0, kGained = 1, kGrouped = 2, kSubblocked = 4 };

// The inputs of a product, for up to kPassTokens tokens. Only the form that the matrix takes need be there.
struct Operand {
  Grid plain;
  Grid gained = {};  // times kCodeGain, and padded with zeros to whole groups
  Grid subblocks = {};
  InputGroup* grouped = nullptr;  // as [group][group_stride]
  Index group_stride = kPassTokens;
  // The panel that is multiplied next, of a matrix of the same shape. Null stands for the following panel.
  const std::byte* next = nullptr;

  Operand from_row(Index row) const {
    return {plain.from_row(row), gained.from_row(row), subblocks.from_row(row),
            grouped + row,       group_stride,         next};
  }
};

// kContinue takes up the chains of an earlier product, as if its columns had come first in this one.
// It is only for use within a product.
enum class Write { kReplace, kAdd, kContinue };

// What a format needs from each instruction set: see simd/products/format_routines.h.
struct FormatRoutines {
  std::string_view name;
  // Fills kPanelRows columns of `out`.
  void (*multiply)(const Matrix& matrix, Index panel, const Operand& in, Index rows, Grid out, Write write);
  // Writes one group of the columns of the tile that starts at `row`, as kLanes rows of floats.
  void (*unpack)(const Matrix& matrix, Index row, Index group, Grid out);
  // Only for a format that rounds.
  void (*quantize)(const float* in, WeightGroup& out) = nullptr;
};

// Whole row-major rows of a checkpoint's values.
struct Slice {
  const Format& format;
  Range rows;
  const std::byte* values;
};

using Pack = void(Matrix& matrix, const Slice& slice, const FormatRoutines& routines);
using Widen = void(const std::byte* values, Index count, float* out);
Pack pack_plain, pack_compact, pack_quantized, pack_mxfp4;
template <const GgufType& kType>
void pack_gguf(Matrix& matrix, const Slice& slice, const FormatRoutines& routines);
Widen widen_float32s, widen_float16s, widen_bfloat16s;

struct Format {
  std::string_view name;
  Index columns, lines;  // this many columns of a tile take this many cache lines
  Index scale_columns;   // how many of a row's columns share their 16-bit scales, or 0 for no scales
  InputForm input;
  Pack* pack;
  // Only if checkpoints hold it: the size there of each `value_columns` values, and how to widen them.
  Index value_bytes = 0;
  Widen* widen = nullptr;
  Index value_columns = 1;
  Index scales = 1;  // for each `scale_columns`

  bool made_from(const Format& source) const {
    const bool converts = !value_bytes || value_bytes == sizeof(float);
    return source.value_bytes &&
           (converts ? source.widen != nullptr : source.pack == pack && source.columns == columns);
  }
};

template <const GgufType& kType>
constexpr Format gguf_format(std::string_view name) {
  return {name,        kType.columns, kType.lines(), kType.columns, kSubblocked, pack_gguf<kType>,
          kType.bytes, nullptr,       kType.columns, kType.steps()};
}
#define PEERD_FORMAT(name, type) gguf_format<type>(name),

inline constexpr Format kFormats[] = {
    // A line is one column.
    {"float32", 1, 1, 0, kPlain, pack_plain, 4, widen_float32s},
    // A line is one column, then the next.
    {"float16", 2, 1, 0, kPlain, pack_plain, 2, widen_float16s},
    // Each lane of a line is one word of a bundle.
    {"bfloat16", kBundleColumns, kBundleWords, kLargestSize, kGained, pack_compact, 2, widen_bfloat16s},
    // Each lane of a line is four columns, a byte each.
    {"int8", kGroupColumns, 16, kGroupColumns, kGrouped, pack_quantized},
    // Each lane of a line is eight columns: four in the low halves of its bytes, then four in the high.
    {"int4", kGroupColumns, 8, kGroupColumns, kGrouped, pack_quantized},
    // Lines are like int4's. The two differ only in the inputs of their products.
    {"mxfp4", kMxColumns, kMxLines, kMxColumns, kPlain, pack_mxfp4, kMxStoredBytes, nullptr, kMxColumns},
    {"mxfp4-int8", kMxColumns, kMxLines, kMxColumns, kSubblocked, pack_mxfp4, kMxStoredBytes, nullptr,
     kMxColumns},
    PEERD_GGUF_TYPES(PEERD_FORMAT)};
constexpr Index kFormatCount = std::size(kFormats);

constexpr Index index_of(const Format& format) { return &format - kFormats; }

template <Index kCount>
constexpr bool match_formats(const FormatRoutines (&routines)[kCount]) {
  bool same = kCount == kFormatCount;
  for (Index i = 0; same && i < kCount; ++i) same = routines[i].name == kFormats[i].name;
  return same;
}

inline const Format& format_named(std::string_view name) {
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
  }
  throw std::invalid_argument("unknown dtype");
}

}  // namespace peerd
