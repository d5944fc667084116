// The product of quantised weights and inputs. Sums within a group are exact integers. Each lane of each
// result is then one chain of fused multiply-adds over ascending groups.

// A reader gives one register of the kQuads sets of kLaneColumns columns in a tile's slab.
struct Int8Reader {
  static constexpr Index kQuads = 1;
  static constexpr int kBias = kInt8Bias;
  static constexpr std::uint32_t kCorrections = kDotBias / kInt4Bias;
  static Bits read(const std::byte* source, Index) { return Bits(load(source)); }
  static Bits add(Bits sums, Bits weights, Bits inputs) { return dot(sums, weights, inputs); }
};

struct Int4Reader {
  static constexpr Index kQuads = 2;
  static constexpr int kBias = kInt4Bias;
  static constexpr std::uint32_t kCorrections = 1;
  static Bits read(const std::byte* source, Index quad) {
    return look_up(kInt4Levels, Bits(load(source)) >> 4 * quad & 0x0f0f0f0f);
  }
  static Bits add(Bits sums, Bits weights, Bits inputs) { return dot_seven_bits(sums, weights, inputs); }
};

struct QuantizedProduct {
  const std::byte* first_tile;
  Index tile_stride;
  const std::byte* scales;
  Index groups;
  const InputGroup* in;
  Index in_stride, rows;
  Grid out;
  Write write;
  const std::byte* next;  // laid out like first_tile and needed soon: it is fetched along the way
  Index next_stride;
};

// Adds the products of one slab of kWide registers of weights and kRows tokens. Registers hold whichever
// is the shorter.
template <typename Reader, Index kRows, Index kWide>
[[gnu::always_inline]] inline void add_slab(Bits (&sums)[kRows][kWide], const std::byte* slab,
                                            Index tile_stride, const InputGroup* in, Index column) {
  constexpr Index kHeld = kRows < kWide ? 1 : kWide;
  PEERD_UNROLL
  for (Index quad = 0; quad < Reader::kQuads; ++quad, column += kLaneColumns) {
    PEERD_UNROLL
    for (Index first = 0; first < kWide; first += kHeld) {
      Bits weights[kHeld];
      PEERD_UNROLL
      for (Index i = first; i < first + kHeld; ++i) {
        weights[i - first] =
            Reader::read(slab + i / kPieces * tile_stride + i % kPieces * sizeof(Bits), quad);
      }
      PEERD_UNROLL
      for (Index row = 0; row < kRows; ++row) {
        const Bits inputs = broadcast_quad(in[row].values + column);
        PEERD_UNROLL
        for (Index i = 0; i < kHeld; ++i)
          sums[row][first + i] = Reader::add(sums[row][first + i], weights[i], inputs);
      }
    }
    // Makes the next quad load its weights again. Holding them would push sums out of the registers.
    asm volatile("" ::: "memory");
  }
}

// Keeps the integer sums of kTiles tiles and kRows tokens in registers.
template <typename Reader, Index kTiles, Index kRows>
[[gnu::noinline]] void multiply_integers(const QuantizedProduct& product, Index tile) {
  constexpr Index kWide = kTiles * kPieces, kScaleBytes = sizeof(WeightGroup::scale);
  const Index tile_stride = product.tile_stride, next_stride = product.next_stride;
  const std::byte* slab = product.first_tile + tile * tile_stride;
  const std::byte* next = product.next + tile * tile_stride;
  const std::byte* scales = product.scales + tile * kLanes * kScaleBytes;
  const InputGroup* in = product.in;

  Floats totals[kRows][kWide];
  PEERD_UNROLL
  for (Index row = 0; row < kRows; ++row) {
    PEERD_UNROLL
    for (Index i = 0; i < kWide; ++i) totals[row][i] = Floats{};
  }
  for (Index group = 0; group < product.groups;
       ++group, in += product.in_stride, scales += kPanelRows * kScaleBytes) {
    Bits sums[kRows][kWide];
    PEERD_UNROLL
    for (Index row = 0; row < kRows; ++row) {
      const Bits correction = (Bits{} + std::uint32_t(in[row].correction)) * Reader::kCorrections;
      PEERD_UNROLL
      for (Index i = 0; i < kWide; ++i) sums[row][i] = correction;
    }
    PEERD_UNROLL
    for (Index tile = 0; tile < kTiles; tile += 2) prefetch(scales + kNearBytes + tile * 32);
#pragma GCC unroll 1
    for (Index column = 0; column < kGroupColumns; column += Reader::kQuads * kLaneColumns) {
      PEERD_UNROLL
      for (Index i = 0; i < kTiles; ++i) prefetch(next + i * tile_stride);
      add_slab<Reader>(sums, slab, tile_stride, in, column);
      slab += kLineBytes;
      next += next_stride;
    }
    PEERD_UNROLL
    for (Index i = 0; i < kWide; ++i) {
      const Floats weight_scales = load_bfloat16(scales + i * kRegisterLanes * kScaleBytes);
      PEERD_UNROLL
      for (Index row = 0; row < kRows; ++row) {
        const Floats sum = __builtin_convertvector(Ints(sums[row][i]), Floats);
        totals[row][i] = fused(sum * weight_scales, broadcast(in[row].scale), totals[row][i]);
      }
    }
  }
  write_sums(totals, product.out.from_column(tile * kLanes), product.write);
}

// Takes up to kMostIntegerRows tokens through a panel, as many tiles at a time as the registers hold.
template <typename Reader, Index kRows = kMostIntegerRows>
void multiply_panel(const QuantizedProduct& product) {
  if constexpr (kRows > 1) {
    if (product.rows < kRows) return multiply_panel<Reader, kRows - 1>(product);
  }
  constexpr Index kTiles = tiles_within(kIntegerAccumulators, kRows);
  for (Index tile = 0; tile < kPanelTiles; tile += kTiles)
    multiply_integers<Reader, kTiles, kRows>(product, tile);
}

template <typename Reader>
void multiply_quantized(const Matrix& matrix, Index panel, const Operand& in, Index rows, Grid out,
                        Write write) {
  // Even shares of the tokens. If there are several, each fetches its share of the next panel.
  const Index shares = divide_up(rows, kMostIntegerRows), next_stride = kLineBytes / shares;
  const std::byte* tiles = matrix.panel(panel);
  const std::byte* next = fetched_ahead(matrix, panel, in, shares == 1);
  for (Index share = 0, row = 0; share < shares; ++share, next += matrix.lines() * next_stride) {
    const Index count = divide_up(rows - row, shares - share);
    multiply_panel<Reader>({tiles, matrix.stream_bytes(), matrix.scales(panel), matrix.groups(),
                            in.grouped + row, in.group_stride, count, out.from_row(row), write, next,
                            next_stride});
    row += count;
  }
}
