// MXFP4 weights. With float inputs, a product has the very bits that it would have with the same weights in
// float32. With int8 inputs it is one of GGUF's types.

// One column of a line's register, without its scale.
inline Floats read_mx(const std::byte* source, Index column) {
  return pick(kMxValues, Bits(load(source)) >> mx_shift(column));
}

// For a few tokens, the weights go straight from memory to the sums.
template <Index kRows>
[[gnu::noinline]] void multiply_mx_directly(const Product& product, const std::byte* all_scales) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return multiply_mx_directly<kRows - 1>(product, all_scales);
  }
  constexpr Index kTiles = tiles_within(kAccumulators / 2, kRows), kWide = kTiles * kPieces;
  constexpr Index kScaleBytes = sizeof(WeightGroup::scale);
  const Index tile_stride = product.tile_stride;
  for (Index tile = 0; tile < kPanelTiles; tile += kTiles) {
    const std::byte *line = product.first_tile + tile * tile_stride,
                    *scales = all_scales + tile * kLanes * kScaleBytes;
    Floats sums[kRows][kWide] = {};
    for (Grid in = product.in; in.data < product.in.data + product.slabs * kMxLineColumns;
         scales += kPanelRows * kScaleBytes) {
      prefetch(scales + kNearBytes, kTiles * kLanes * kScaleBytes);
      Floats factors[kWide];
      PEERD_UNROLL
      for (Index i = 0; i < kWide; ++i) factors[i] = load_bfloat16(scales + i * kRegisterLanes * kScaleBytes);
#pragma GCC unroll 1
      for (Index count = 0; count < kMxLines; ++count, line += kLineBytes, in.data += kMxLineColumns) {
        PEERD_UNROLL
        for (Index i = 0; i < kTiles; ++i) prefetch(line + i * tile_stride + kNearBytes);
        PEERD_UNROLL
        for (Index column = 0; column < kMxLineColumns; ++column) {
          PEERD_UNROLL
          for (Index i = 0; i < kWide; ++i) {
            const Floats weight =
                read_mx(line + i / kPieces * tile_stride + i % kPieces * sizeof(Bits), column) * factors[i];
            PEERD_UNROLL
            for (Index row = 0; row < kRows; ++row)
              sums[row][i] = fused(weight, broadcast(in[row][column]), sums[row][i]);
          }
        }
      }
    }
    write_sums(sums, product.out.from_column(tile * kLanes), product.write);
  }
}

// Writes one block of the columns of `rows` rows from `row` on as floats, one column to a row of `out`.
inline void widen_mx(const Matrix& matrix, Index row, Index rows, Index block, Grid out) {
  for (Index i = 0; i < rows; i += kRegisterLanes) {
    const Floats scales = load_bfloat16(matrix.scale_of(row + i, block));
    const std::byte* line =
        matrix.tile_of(row + i) + block * kMxLines * kLineBytes + i % kLanes * kLaneColumns;
    for (Index first = 0; first < kMxColumns; first += kMxLineColumns, line += kLineBytes) {
      prefetch(line + kNearBytes);
      PEERD_UNROLL
      for (Index column = 0; column < kMxLineColumns; ++column)
        store(out[first + column] + i, read_mx(line, column) * scales);
    }
  }
}

inline void multiply_mx(const Matrix& matrix, Index panel, const Operand& in, Index rows, Grid out,
                        Write write) {
  constexpr Index kDirectRows = 3, kStripColumns = 3 * kMxColumns;  // a strip stays in the first-level cache
  if (rows <= kDirectRows) {
    return multiply_mx_directly<kDirectRows>(product_of(matrix, panel, in, in.plain, rows, out, write),
                                             matrix.scales(panel));
  }
  alignas(64) float floats[kStripColumns * kPanelRows], totals[kPassTokens * kPanelRows];
  const Grid strip{floats, kPanelRows}, sums{totals, kPanelRows};
  for (Index first = 0; first < matrix.columns(); first += kStripColumns) {
    const Index columns = std::min(kStripColumns, matrix.columns() - first);
    for (Index column = 0; column < columns; column += kMxColumns) {
      widen_mx(matrix, panel * kPanelRows, kPanelRows, (first + column) / kMxColumns, strip.from_row(column));
    }
    multiply_floats(in.plain.from_column(first), rows, strip, columns, kPanelRows, sums,
                    first ? Write::kContinue : Write::kReplace);
  }
  write_totals(sums, rows, out, write);
}

inline void unpack_mx(const Matrix& matrix, Index row, Index group, Grid out) {
  alignas(64) float floats[kGroupColumns * kLanes] = {};
  const Grid columns{floats, kLanes};
  const Index first = group * kGroupColumns;
  for (Index column = 0; column < std::min(kGroupColumns, matrix.columns() - first); column += kMxColumns) {
    widen_mx(matrix, row, kLanes, (first + column) / kMxColumns, columns.from_row(column));
  }
  for (Index lane = 0; lane < kLanes; lane += kRegisterLanes) {
    for (Index column = 0; column < kGroupColumns; column += kRegisterLanes) {
      Floats square[kRegisterLanes];
      PEERD_UNROLL
      for (Index i = 0; i < kRegisterLanes; ++i) square[i] = load(columns[column + i] + lane);
      transpose(square);
      PEERD_UNROLL
      for (Index i = 0; i < kRegisterLanes; ++i) store(out[lane + i] + column, square[i]);
    }
  }
}
