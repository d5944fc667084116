#include "formats/compact.h"

#include <algorithm>

#include "base/halves.h"
#include "formats/matrix.h"

namespace peerd {
namespace {

constexpr int kMantissaBits = 7, kExponents = 256;
constexpr std::uint16_t kSign = 0x8000, kMagnitude = 0x7fff;
// Codes have the exponents from 1 to 15. Subnormal ones would slow many processors down.
constexpr int kCodeExponents = 15;
// A scale is 2^shift / kCodeGain, and must be finite.
constexpr int kScaleBias = 127 - 64, kLargestShift = 254 - kScaleBias;
// Strays are rare, so runs of this many columns are searched only if they have one.
constexpr Index kRunColumns = 64;

// How far to lower the row's exponents so as to leave the fewest strays.
int best_shift(const std::byte* values, Index columns) {
  std::int32_t counts[kExponents] = {};
  for (Index i = 0; i < columns; ++i)
    ++counts[(read<std::uint16_t>(values + 2 * i) & kMagnitude) >> kMantissaBits];
  int covered = 0, most = 0, best = 0;
  for (int exponent = 1; exponent < kCodeExponents; ++exponent) covered += counts[exponent];
  for (int shift = 0; shift <= kLargestShift; ++shift) {
    covered += counts[shift + kCodeExponents];
    if (covered > most) {
      most = covered;
      best = shift;
    }
    covered -= counts[shift + 1];
  }
  return best;
}

std::uint32_t pair_at(const std::uint16_t* codes) { return codes[0] | std::uint32_t{codes[1]} << 16; }

std::array<std::uint32_t, kBundleWords> bundle_of(const std::uint16_t* codes) {
  constexpr std::uint32_t kFree = ~(kCodeBits << 16 | kCodeBits);
  const std::uint32_t a = pair_at(codes), b = pair_at(codes + 2), c = pair_at(codes + 4);
  const std::uint32_t owed = pair_at(codes + 6) ^ PEERD_LAST_CODES(a, b, c);
  return {{a | (owed << 4 & kFree), b | (owed << 8 & kFree), c | ((owed << 12 | owed >> 20) & kFree)}};
}

// Fills `codes`, appends the row's strays, and returns its scale as a bfloat16.
std::uint16_t encode_row(const std::byte* values, Index columns, std::uint16_t row_in_panel,
                         std::uint16_t* codes, std::vector<Stray>& strays) {
  const int shift = best_shift(values, columns);
  const std::uint16_t lowest = (shift + 1) << kMantissaBits;
  for (Index first = 0; first < columns; first += kRunColumns) {
    const Index end = std::min(first + kRunColumns, columns);
    std::uint16_t lost = 0;
    for (Index i = first; i < end; ++i) {
      const std::uint16_t value = read<std::uint16_t>(values + 2 * i), above = (value & kMagnitude) - lowest;
      const std::uint16_t fits = -(above < kCodeExponents << kMantissaBits);
      codes[i] = (value & kSign) | ((above + (1 << kMantissaBits)) & fits);
      lost |= value & kMagnitude & ~fits;
    }
    for (Index i = first; lost && i < end; ++i) {
      const std::uint16_t value = read<std::uint16_t>(values + 2 * i);
      if (value & kMagnitude && !(codes[i] & kMagnitude))
        strays.push_back({std::int32_t(i), row_in_panel, value});
    }
  }
  return (shift + kScaleBias) << kMantissaBits;
}

}  // namespace

void pack_compact(Matrix& matrix, const Slice& slice, const FormatRoutines&) {
  const Index columns = matrix.columns();
  const std::byte* values = slice.values;
  std::vector<std::uint16_t> codes(round_up(columns, kBundleColumns));
  for (Index row = slice.rows.first; row < slice.rows.end;) {
    const Range in_panel{row, std::min(slice.rows.end, round_up(row + 1, kPanelRows))};
    std::vector<Stray> strays;
    for (; row < in_panel.end; ++row, values += 2 * columns) {
      const std::uint16_t scale = encode_row(values, columns, row % kPanelRows, codes.data(), strays);
      std::memcpy(matrix.scale_of(row, 0), &scale, sizeof scale);
      std::byte* lane = matrix.tile_of(row) + row % kLanes * 4;
      for (Index column = 0; column < columns; column += kBundleColumns) {
        for (std::uint32_t word : bundle_of(&codes[column])) {
          std::memcpy(std::exchange(lane, lane + kLineBytes), &word, sizeof word);
        }
      }
    }
    matrix.replace_strays(in_panel, strays);
  }
}

}  // namespace peerd
