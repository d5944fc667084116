// The product with bfloat16 weights. Each lane of each result is one chain of fused multiply-adds over the
// codes, times the row's scale. The row's strays are then added, in the order of their columns.

struct CodeReader {
  static constexpr Index kColumns = kBundleColumns, kLines = kBundleWords;
  static Floats read(const std::byte* bundle, Index column, Index part) {
    const auto word = [&](Index i) { return Bits(load(bundle + i * kStepBytes + part * sizeof(Bits))); };
    const Bits pair =
        column / 2 < kBundleWords ? word(column / 2) : PEERD_LAST_CODES(word(0), word(1), word(2));
    return Floats((column % 2 ? pair : pair << 16) & kCodeBits << 16);
  }
};

// For one group of tokens. Their inputs get the gain a strip at a time, which stays in the nearest cache.
[[gnu::noinline]] inline void multiply_codes(Product group, Index columns, Index next_stride) {
  constexpr Index kStripColumns = 512, kStride = kStripColumns + kLanes;
  alignas(64) float floats[kMostRows * kStride];
  const View in = std::exchange(group.in, {floats, kStride});
  for (Index first = 0; first < columns; first += kStripColumns, group.write = Write::kContinue) {
    const Index count = std::min(kStripColumns, columns - first);
    for (Index row = 0; row < group.rows; ++row) {
      for (Index i = 0; i < count; ++i) floats[row * kStride + i] = in[row][first + i] * kCodeGain;
      std::fill_n(group.in[row] + count, kBundleColumns, 0.0f);
    }
    group.steps = divide_up(count, kBundleColumns);
    multiply_group<CodeReader>(group, next_stride);
    group.first_tile += group.steps * group.step_stride;
    group.next += group.steps * next_stride;
  }
}

// Writes a bundle of each of a panel's tiles as floats with the gain, one column to a row of `out`.
inline void widen_bundles(const std::byte* bundles, Index tile_stride, View out) {
  for (Index i = 0; i < kPanelTiles * kParts; ++i) {
    Floats codes[kBundleColumns];
    PEERD_UNROLL
    for (Index column = 0; column < kBundleColumns; ++column) {
      codes[column] = CodeReader::read(bundles + i / kParts * tile_stride, column, i % kParts);
    }
    PEERD_UNROLL
    for (Index column = 0; column < kBundleColumns; ++column) {
      store(out[column] + i * kRegisterLanes, codes[column] * kCodeGain);
    }
  }
}

// For many groups, it is quicker to widen each code once. Either side's gain gives the same products, unless
// an input is 2^64 or more, which the gain makes infinite.
[[gnu::noinline]] inline void multiply_widened(const Product& product, Index columns) {
  constexpr Index kStripColumns = 256;
  alignas(64) float floats[kStripColumns * kPanelRows];
  const View widened{floats, kPanelRows};
  const std::byte* bundles = product.first_tile;
  Product strip = product;
  strip.first_tile = strip.next = reinterpret_cast<const std::byte*>(floats);
  strip.tile_stride = kStepBytes;
  strip.step_stride = kPanelTiles * kStepBytes;
  for (Index first = 0; first < columns; first += kStripColumns, strip.write = Write::kContinue) {
    strip.steps = std::min(kStripColumns, columns - first);
    strip.in = product.in.from_column(first);
    for (Index column = 0; column < strip.steps; column += kBundleColumns, bundles += product.step_stride) {
      widen_bundles(bundles, product.tile_stride, widened.from_row(column));
    }
    // Each group fetches its share of the next strip's bundles.
    const std::byte* next = bundles;
    for_each_group(strip, [&](const Product& group, Index) {
      const Index share = kStripColumns / kBundleColumns * product.step_stride * group.rows / product.rows;
      for (Index tile = 0; tile < kPanelTiles; ++tile) prefetch(next + tile * product.tile_stride, share);
      next += share;
      multiply_group<Float32Reader>(group, 0);
    });
  }
}

// Turns the results of a product with the codes into those with the weights.
inline void finish_sums(const Matrix& matrix, Index panel, const Product& codes, View out, Write write) {
  const View sums = codes.out;
  for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
    const Floats scales = load_bfloat16(matrix.scale_of(panel * kPanelRows + i, 0));
    for (Index row = 0; row < codes.rows; ++row) store(sums[row] + i, load(sums[row] + i) * scales);
  }
  for (const Stray& stray : matrix.strays(panel)) {
    const float weight = widen_bfloat16(stray.value);
    for (Index row = 0; row < codes.rows; ++row) sums[row][stray.row] += weight * codes.in[row][stray.column];
  }
  for (Index row = 0; row < codes.rows; ++row) {
    for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
      const Floats sum = load(sums[row] + i);
      store(out[row] + i, write == Write::kAdd ? load(out[row] + i) + sum : sum);
    }
  }
}

// Like its parts, it stays out of line, so that their large buffers are never in one frame.
[[gnu::noinline]] inline void multiply_compact(const Matrix& matrix, Index panel, View in, Index rows,
                                               View out, Write write) {
  const std::vector<Stray>& strays = matrix.strays(panel);
  prefetch(strays.data(), strays.size() * sizeof(Stray));
  prefetch(matrix.scales(panel), kPanelRows * sizeof(WeightGroup::scale));
  alignas(64) float sums[kPassTokens * kPanelRows];
  Product codes = product_of(matrix, panel, in, rows, {sums, kPanelRows}, Write::kReplace);
  codes.steps /= kBundleWords;
  codes.step_stride *= kBundleWords;
  if (rows > 4 * kMostRows) {
    multiply_widened(codes, matrix.columns());
  } else {
    for_each_group(codes, [&](const Product& group, Index next_stride) {
      multiply_codes(group, matrix.columns(), next_stride);
    });
  }
  finish_sums(matrix, panel, codes, out, write);
}

inline void multiply(const Matrix& matrix, Index panel, View in, Index rows, View out, Write write) {
  if (matrix.format() == Format::kBFloat16) return multiply_compact(matrix, panel, in, rows, out, write);
  const Product product = product_of(matrix, panel, in, rows, out, write);
  matrix.format() == Format::kFloat32 ? compute<Float32Reader>(product) : compute<Float16Reader>(product);
}
