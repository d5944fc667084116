// The product with a matrix's transpose. A patch of the matrix at a time is unpacked into floats, so no
// second copy of it exists. Patches have a fixed size and are added in order, which fixes every bit.

constexpr Index kPatchRows = 2 * kPanelRows;

// Swaps the lanes of `upper` that have the bit kDistance with the lanes of `lower` that lack it.
template <Index kDistance, std::size_t... kLane>
[[gnu::always_inline]] inline void swap_corners(Floats& upper, Floats& lower, std::index_sequence<kLane...>) {
  const Floats a = upper, b = lower;
#ifdef __clang__
  upper = __builtin_shufflevector(a, b, (kLane & kDistance ? kRegisterLanes + kLane - kDistance : kLane)...);
  lower = __builtin_shufflevector(a, b, (kLane & kDistance ? kRegisterLanes + kLane : kLane + kDistance)...);
#else
  upper = __builtin_shuffle(a, b, Bits{(kLane & kDistance ? kRegisterLanes + kLane - kDistance : kLane)...});
  lower = __builtin_shuffle(a, b, Bits{(kLane & kDistance ? kRegisterLanes + kLane : kLane + kDistance)...});
#endif
}

template <Index kDistance = 1>
[[gnu::always_inline]] inline void transpose(Floats (&square)[kRegisterLanes]) {
  PEERD_UNROLL
  for (Index i = 0; i < kRegisterLanes; ++i) {
    if (!(i & kDistance)) swap_corners<kDistance>(square[i], square[i + kDistance], EachLane());
  }
  if constexpr (2 * kDistance < kRegisterLanes) transpose<2 * kDistance>(square);
}

// out = in * tiles, where `tiles` has `steps` rows of `columns` floats. It writes whole tiles of columns.
[[gnu::noinline]] inline void multiply_floats(View in, Index rows, View tiles, Index steps, Index columns,
                                              View out, Write write) {
  const auto* first = reinterpret_cast<const std::byte*>(tiles.data);
  compute<Float32Reader>({first, divide_up(columns, kLanes), kStepBytes, steps,
                          tiles.stride * Index{sizeof(float)}, in, rows, out, write, first});
}

// Reads a quantised tile as the exact readers read theirs, without its scales.
template <typename Codes, int kBias>
struct LevelReader {
  static constexpr Index kColumns = Codes::kQuads * kLaneColumns, kLines = 1;
  static Floats read(const std::byte* step, Index column, Index part) {
    const Bits bytes = Codes::read(step + part * sizeof(Bits), column / kLaneColumns);
    return __builtin_convertvector(Ints(bytes >> 8 * (column % kLaneColumns) & 0xff) - kBias, Floats);
  }
};

// Writes one group of the columns of the tile that starts at `row`, as kLanes rows of floats.
template <typename Reader>
void unpack_tile(const Matrix& matrix, Index row, Index group, View out) {
  constexpr Index kSteps = kGroupColumns / Reader::kColumns * Reader::kLines;
  const Index panel = row / kPanelRows, steps = std::min(kSteps, matrix.steps() - group * kSteps);
  const std::byte* tile = matrix.panel(panel) + row % kPanelRows / kLanes * matrix.stream_bytes();
  tile += group * kSteps * kStepBytes;
  // The last group of an exact matrix may stop short.
  alignas(64) std::byte padded[kSteps * kStepBytes];
  if (steps < kSteps) {
    std::fill(std::copy_n(tile, steps * kStepBytes, padded), std::end(padded), std::byte{});
    tile = padded;
  }
#pragma GCC unroll 1
  for (Index part = 0; part < kParts; ++part) {
    const std::byte* scale = matrix.scale_of(row + part * kRegisterLanes, matrix.quantized() ? group : 0);
    const Floats scales = matrix.scale_groups() ? load_bfloat16(scale) : broadcast(1.0f);
    const float gain = matrix.format() == Format::kBFloat16 ? kCodeGain : 1.0f;
#pragma GCC unroll 1
    for (Index first = 0; first < kGroupColumns; first += kRegisterLanes) {
      Floats square[kRegisterLanes];
      PEERD_UNROLL
      for (Index i = 0; i < kRegisterLanes; ++i) {
        const Index column = first + i;
        const std::byte* step = tile + column / Reader::kColumns * Reader::kLines * kStepBytes;
        square[i] = Reader::read(step, column % Reader::kColumns, part) * gain * scales;
      }
      transpose(square);
      PEERD_UNROLL
      for (Index i = 0; i < kRegisterLanes; ++i) store(out[part * kRegisterLanes + i] + first, square[i]);
    }
  }
  const Index columns = std::min(kGroupColumns, matrix.columns() - group * kGroupColumns);
  for (Index lane = 0; matrix.quantized() && lane < kLanes; ++lane) {
    rotate_back(out[lane]);
    std::fill(out[lane] + columns, out[lane] + kGroupColumns, 0.0f);
  }
}

inline void restore_strays(const Matrix& matrix, Index panel, Index group, View out) {
  for (const Stray& stray :
       matrix.strays_between(panel, group * kGroupColumns, (group + 1) * kGroupColumns)) {
    out[stray.row][stray.column % kGroupColumns] = widen_bfloat16(stray.value);
  }
}

inline void multiply_transposed(const Matrix& matrix, Index group, View in, Index rows, View out,
                                Write write) {
  const Format format = matrix.format();
  const auto unpack = format == Format::kFloat32    ? unpack_tile<Float32Reader>
                      : format == Format::kFloat16  ? unpack_tile<Float16Reader>
                      : format == Format::kBFloat16 ? unpack_tile<CodeReader>
                      : format == Format::kInt8     ? unpack_tile<LevelReader<Int8Reader, kInt8Bias>>
                                                    : unpack_tile<LevelReader<Int4Reader, kInt4Bias>>;
  alignas(64) float floats[kPatchRows * kGroupColumns];
  const View patch{floats, kGroupColumns};
  for (Index first = 0; first < matrix.rows(); first += kPatchRows, write = Write::kAdd) {
    const Index count = std::min(kPatchRows, matrix.rows() - first);
    for (Index row = 0; row < count; row += kLanes) unpack(matrix, first + row, group, patch.from_row(row));
    for (Index row = 0; format == Format::kBFloat16 && row < count; row += kPanelRows) {
      restore_strays(matrix, (first + row) / kPanelRows, group, patch.from_row(row));
    }
    multiply_floats(in.from_column(first), rows, patch, count, kGroupColumns, out, write);
  }
}
