// The product with bfloat16 weights. Each lane of each result is one chain of fused multiply-adds over the
// codes, times the row's scale. The row's strays are then added, in the order of their columns.

struct CodeReader {
  static constexpr Index kColumns = kBundleColumns, kLines = kBundleWords;
  static Floats read(const std::byte* bundle, Index column, Index piece) {
    const auto word = [&](Index i) { return Bits(load(bundle + i * kLineBytes + piece * sizeof(Bits))); };
    const Bits pair =
        column / 2 < kBundleWords ? word(column / 2) : PEERD_LAST_CODES(word(0), word(1), word(2));
    return Floats((column % 2 ? pair : pair << 16) & kCodeBits << 16);
  }
};

// Writes a bundle of each of a panel's tiles as floats, one column to a row of `out`.
inline void widen_bundles(const std::byte* bundles, Index tile_stride, Grid out) {
  for (Index i = 0; i < kPanelTiles * kPieces; ++i) {
    Floats codes[kBundleColumns];
    PEERD_UNROLL
    for (Index column = 0; column < kBundleColumns; ++column) {
      codes[column] = CodeReader::read(bundles + i / kPieces * tile_stride, column, i % kPieces);
    }
    PEERD_UNROLL
    for (Index column = 0; column < kBundleColumns; ++column) {
      store(out[column] + i * kRegisterLanes, codes[column]);
    }
  }
}

// For many tokens, it is quicker to widen each code once.
[[gnu::noinline]] inline void multiply_widened(const Product& product) {
  const Index columns = product.slabs * kBundleColumns;
  constexpr Index kStripColumns = 256;
  alignas(64) float floats[kStripColumns * kPanelRows];
  const Grid widened{floats, kPanelRows};
  const std::byte* bundles = product.first_tile;
  Product strip = product;
  strip.first_tile = strip.next = reinterpret_cast<const std::byte*>(floats);
  strip.tile_stride = kLineBytes;
  strip.slab_stride = kPanelTiles * kLineBytes;
  for (Index first = 0; first < columns; first += kStripColumns, strip.write = Write::kContinue) {
    strip.slabs = std::min(kStripColumns, columns - first);
    strip.in = product.in.from_column(first);
    for (Index column = 0; column < strip.slabs; column += kBundleColumns, bundles += product.slab_stride) {
      widen_bundles(bundles, product.tile_stride, widened.from_row(column));
    }
    // Each group fetches its share of the next strip's bundles.
    const std::byte* next = bundles;
    for_each_group(strip, [&](const Product& group, Index) {
      const Index share = kStripColumns / kBundleColumns * product.slab_stride * group.rows / product.rows;
      for (Index tile = 0; tile < kPanelTiles; ++tile) prefetch(next + tile * product.tile_stride, share);
      next += share;
      multiply_group<Float32Reader>(group, 0);
    });
  }
}

// Turns the results of a product with the codes into those with the weights.
inline void finish_sums(const Matrix& matrix, Index panel, const Product& codes, Grid out, Write write) {
  const Grid sums = codes.out;
  for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
    const Floats scales = load_bfloat16(matrix.scale_of(panel * kPanelRows + i, 0));
    for (Index row = 0; row < codes.rows; ++row) store(sums[row] + i, load(sums[row] + i) * scales);
  }
  for (const Stray& stray : matrix.strays(panel)) {
    const float weight = widen_bfloat16(stray.value);
    for (Index row = 0; row < codes.rows; ++row) {
      sums[row][stray.row] += weight * (codes.in[row][stray.column] / kCodeGain);
    }
  }
  for (Index row = 0; row < codes.rows; ++row) {
    for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
      const Floats sum = load(sums[row] + i);
      store(out[row] + i, write == Write::kAdd ? load(out[row] + i) + sum : sum);
    }
  }
}

inline void multiply_compact(const Matrix& matrix, Index panel, const Operand& in, Index rows, Grid out,
                             Write write) {
  const std::vector<Stray>& strays = matrix.strays(panel);
  prefetch(strays.data(), strays.size() * sizeof(Stray));
  prefetch(matrix.scales(panel), kPanelRows * sizeof(WeightGroup::scale));
  alignas(64) float sums[kPassTokens * kPanelRows];
  Product codes = product_of(matrix, panel, in, in.gained, rows, {sums, kPanelRows}, Write::kReplace);
  codes.slabs /= kBundleWords;
  codes.slab_stride *= kBundleWords;
  rows > 4 * kMostRows ? multiply_widened(codes) : compute<CodeReader>(codes);
  finish_sums(matrix, panel, codes, out, write);
}
