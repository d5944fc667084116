// Turns a tile of any format back into rows of floats, for embeddings and gradients.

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

// Reads a quantised tile as the exact readers read theirs, without its scales.
template <typename Codes>
struct LevelReader {
  static constexpr Index kColumns = Codes::kQuads * kLaneColumns, kLines = 1;
  static Floats read(const std::byte* slab, Index column, Index piece) {
    const Bits bytes = Codes::read(slab + piece * sizeof(Bits), column / kLaneColumns);
    return __builtin_convertvector(Ints(bytes >> 8 * (column % kLaneColumns) & 0xff) - Codes::kBias, Floats);
  }
};

// Each weight is what the reader gives, times `gain` and its scale if it has one.
template <typename Reader>
void unpack_tile(const Matrix& matrix, Index row, Index group, Grid out, float gain) {
  constexpr Index kLines = kGroupColumns / Reader::kColumns * Reader::kLines;
  const Index lines = std::min(kLines, matrix.lines() - group * kLines);
  const Index scale_columns = matrix.format().scale_columns;
  const Index scale = scale_columns ? group * kGroupColumns / scale_columns : 0;
  const std::byte* tile = matrix.tile_of(row) + group * kLines * kLineBytes;
  // The last group of an exact matrix may stop short.
  alignas(64) std::byte padded[kLines * kLineBytes];
  if (lines < kLines) {
    std::fill(std::copy_n(tile, lines * kLineBytes, padded), std::end(padded), std::byte{});
    tile = padded;
  }
#pragma GCC unroll 1
  for (Index piece = 0; piece < kPieces; ++piece) {
    const Floats scales =
        scale_columns ? load_bfloat16(matrix.scale_of(row + piece * kRegisterLanes, scale)) : broadcast(1.0f);
#pragma GCC unroll 1
    for (Index first = 0; first < kGroupColumns; first += kRegisterLanes) {
      Floats square[kRegisterLanes];
      PEERD_UNROLL
      for (Index i = 0; i < kRegisterLanes; ++i) {
        const Index column = first + i;
        const std::byte* slab = tile + column / Reader::kColumns * Reader::kLines * kLineBytes;
        square[i] = Reader::read(slab, column % Reader::kColumns, piece) * gain * scales;
      }
      transpose(square);
      PEERD_UNROLL
      for (Index i = 0; i < kRegisterLanes; ++i) store(out[piece * kRegisterLanes + i] + first, square[i]);
    }
  }
}

template <typename Reader>
void unpack_plain(const Matrix& matrix, Index row, Index group, Grid out) {
  unpack_tile<Reader>(matrix, row, group, out, 1.0f);
}

inline void unpack_compact(const Matrix& matrix, Index row, Index group, Grid out) {
  unpack_tile<CodeReader>(matrix, row, group, out, kCodeGain);
  const Index first = group * kGroupColumns;
  for (const Stray& stray : matrix.strays_between(row / kPanelRows, {first, first + kGroupColumns})) {
    const Index lane = stray.row - row % kPanelRows;
    if (0 <= lane && lane < kLanes) out[lane][stray.column - first] = widen_bfloat16(stray.value);
  }
}

template <typename Codes>
void unpack_quantized(const Matrix& matrix, Index row, Index group, Grid out) {
  unpack_tile<LevelReader<Codes>>(matrix, row, group, out, 1.0f);
  const Index columns = std::min(kGroupColumns, matrix.columns() - group * kGroupColumns);
  for (Index lane = 0; lane < kLanes; ++lane) {
    rotate_back(out[lane]);
    std::fill(out[lane] + columns, out[lane] + kGroupColumns, 0.0f);
  }
}
