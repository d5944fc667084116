// The product of GGUF's types and inputs rounded to bytes. Sums within a subblock are exact integers. For
// each superblock, a lane of a result adds one chain of fused multiply-adds over its subblocks, then its
// offsets.

inline void quantize_subblocks(const float* in, Index columns, float* encoded) {
  auto* out = reinterpret_cast<InputSubblock*>(encoded);
  for (const float* end = in + columns; in < end; in += kSubblockColumns, ++out) {
    Floats values[2 * kPieces];
    std::memcpy(values, in, sizeof values);
    const float peak = std::fabs(peak_of(values)), inverse = 127 / peak;
    Bits halves[2] = {};
    PEERD_UNROLL
    for (Index i = 0; i < 2 * kPieces; ++i) {
      const Bits rounded = nearest_integers(values[i] * inverse);
      store_low_bytes(out->values + i * kRegisterLanes, rounded);
      halves[i / kPieces] += rounded;
    }
    const std::int32_t low = fold_lanes<Sum>(halves[0]), high = fold_lanes<Sum>(halves[1]);
    out->scale = peak * (1.0f / 127);
    out->sums[0] = (low + high) * out->scale;
    out->sums[1] = low * out->scale;
    out->sums[2] = high * out->scale;
    out->correction = std::uint32_t(low + high) * -kInt8Bias;
  }
}

// How a type's products are summed. Types that agree in this share their code for many tokens.
template <Index kQuads, Index kColumns, bool kHasScales>
struct Summing {
  // The quads that `dot_small` may add up. If none, the levels take all eight bits, and are signed.
  static constexpr bool kSmall = kQuads > 0;
  static constexpr Index kRunQuads = kSmall ? kQuads : kSubblockQuads;
  static constexpr Index kScaleColumns = kColumns;
  static constexpr bool kScaled = kHasScales;
};

constexpr Index run_quads(const GgufType& type) {
  Index quads = type.top > 127 ? 0 : type.scale_columns / kLaneColumns;
  while (quads * type.top * 127 > kSmallDotLimit) quads /= 2;
  return quads;
}

template <const GgufType& kType>
using SummingOf = Summing<run_quads(kType), kType.scale_columns, (kType.factor_bits > 0)>;

// What multiplies the sums of a panel's rows within one superblock. Here an offset includes the zero.
struct Factors {
  Bits scales[2 * kSubblocks][kPanelRegisters];
  Floats steps[kSubblocks][kPanelRegisters], offsets[2 * kSubblocks][kPanelRegisters];
};

template <const GgufType& kType>
[[gnu::noinline]] void read_factors(Superblock<kType> panel, Index tile_stride, Index subblocks,
                                    Factors& out) {
  constexpr bool kSmall = SummingOf<kType>::kSmall;
  constexpr Index kScales = kType.scales();
#pragma GCC unroll 1
  for (Index i = 0; i < kPanelRegisters; ++i) {
    const Superblock<kType> rows = panel.after(i, tile_stride);
    if constexpr (kType.factor_bits) {
      out.steps[0][i] = rows.step(0);
      const Floats unit = kType.has_minimums() ? -rows.step(1) : rows.step(0) * float(-kType.zero);
      PEERD_UNROLL
      for (Index first = 0; first < kScales; first += kLaneColumns) {
        const Bits scales = rows.factors(first),
                   offsets = rows.factors(kType.has_minimums() ? kScales + first : first);
        PEERD_UNROLL
        for (Index byte = 0; byte < kLaneColumns; ++byte) {
          if (kSmall) {
            out.scales[first + byte][i] = small_factor(scales, byte, kType.scale_zero);
            out.offsets[first + byte][i] = unit * rows.factor(offsets, byte);
          } else {
            out.scales[first + byte][i] = byte_of(scales, byte) - kType.scale_zero;
          }
        }
      }
    } else {
      for (Index index = 0; index < subblocks; ++index) {
        out.steps[index][i] = rows.step(index * kType.steps());
        if (kSmall)
          out.offsets[index][i] =
              kType.has_minimums() ? rows.step(2 * index + 1) : rows.step(index) * float(-kType.zero);
      }
    }
  }
}

// Makes the compiler keep this very pointer. It would derive each address afresh, with more instructions
// than the arithmetic takes.
template <typename T>
[[gnu::always_inline]] inline const T* advanced(const T* pointer, Index count) {
  pointer += count;
  asm("" : "+r"(pointer));
  return pointer;
}

// These two go through the levels of kTiles tiles, subblock by subblock. For a few tokens, the levels go
// straight from memory to the sums.
template <const GgufType& kType>
struct PackedLevels {
  Superblock<kType> panel;
  Index tile_stride;

  template <Index kTiles>
  struct Cursor {
    const std::byte* lines[kTiles];

    [[gnu::always_inline]] Cursor(const PackedLevels& all, Index tile) {
      const std::byte* next = all.panel.codes(0) + tile * all.tile_stride;
      PEERD_UNROLL
      for (Index i = 0; i < kTiles; ++i, next = advanced(next, all.tile_stride)) lines[i] = next;
    }
    [[gnu::always_inline]] Bits read(Index quad, Index i) const {
      return read_levels<kType>(lines[i / kPieces] + i % kPieces * sizeof(Bits), quad);
    }
    // Spread over the quads, as bursts would stall.
    [[gnu::always_inline]] void fetch(Index quad) const {
      const Index line = quad * kType.code_bits / 8;
      if (quad > 0 && line == (quad - 1) * kType.code_bits / 8) return;
      PEERD_UNROLL
      for (Index i = 0; i < kTiles; ++i) prefetch(lines[i] + line * kLineBytes + kNearBytes);
    }
    [[gnu::always_inline]] void step() {
      PEERD_UNROLL
      for (Index i = 0; i < kTiles; ++i) lines[i] = advanced(lines[i], kType.code_bits * kLineBytes);
    }
  };
};

// For more, they are unpacked once, and stay in the first-level cache.
struct UnpackedLevels {
  const Bits* levels;             // as [quad][register]
  const std::byte* next;          // in the first tile: what is needed soon, and is fetched along the way
  Index tile_stride, next_bytes;  // the latter for each subblock

  template <Index kTiles>
  struct Cursor {
    const Bits* levels;
    const std::byte* next;
    const Index tile_stride, next_bytes;

    [[gnu::always_inline]] Cursor(const UnpackedLevels& all, Index tile)
        : levels(all.levels + tile * kPieces),
          next(all.next + tile * all.tile_stride),
          tile_stride(all.tile_stride),
          next_bytes(all.next_bytes) {}
    [[gnu::always_inline]] Bits read(Index quad, Index i) const { return levels[quad * kPanelRegisters + i]; }
    [[gnu::always_inline]] void fetch(Index quad) const {
      for (Index i = 0; quad == 0 && i < kTiles; ++i) prefetch(next + i * tile_stride, next_bytes);
    }
    [[gnu::always_inline]] void step() {
      levels = advanced(levels, kSubblockQuads * kPanelRegisters);
      next = advanced(next, next_bytes);
    }
  };
};

template <const GgufType& kType>
[[gnu::noinline]] void unpack_levels(Superblock<kType> panel, Index tile_stride, Index subblocks, Bits* out) {
#pragma GCC unroll 1
  for (Index i = 0; i < kPanelRegisters; ++i) {
    const Superblock<kType> rows = panel.after(i, tile_stride);
#pragma GCC unroll 1
    for (Index subblock = 0; subblock < subblocks; ++subblock) {
      Bits levels[kSubblockQuads];
      PEERD_UNROLL
      for (Index quad = 0; quad < kSubblockQuads; ++quad)
        levels[quad] = read_levels<kType>(rows.codes(subblock), quad);
      PEERD_UNROLL
      for (Index quad = 0; quad < kSubblockQuads; ++quad) {
        out[(subblock * kSubblockQuads + quad) * kPanelRegisters + i] = levels[quad];
      }
    }
  }
}

// A panel's rows times some tokens, within one superblock.
struct SuperblockProduct {
  const Factors& factors;
  Index subblocks;
  Grid in;  // of subblocks
  Index rows;
  Grid totals;

  const InputSubblock& input(Index row, Index subblock) const {
    return reinterpret_cast<const InputSubblock*>(in[row])[subblock];
  }
};

// Calls the body for each token's `row`, and each register `i` of weights.
#define PEERD_FOR_EACH_SUM                       \
  PEERD_UNROLL                                   \
  for (Index i = 0; i < kWide; ++i) PEERD_UNROLL \
  for (Index row = 0; row < kRows; ++row)

// Keeps the integer sums of kTiles tiles and kRows tokens in registers.
template <typename How, Index kTiles, Index kRows, typename Levels>
[[gnu::noinline]] void multiply_tiles(const Levels& all_levels, const SuperblockProduct& given, Index tile) {
  constexpr Index kWide = kTiles * kPieces, kScales = kSubblockColumns / How::kScaleColumns;
  const SuperblockProduct product = given;
  typename Levels::template Cursor<kTiles> levels(all_levels, tile);
  const Factors& factors = product.factors;
  const Index first = tile * kPieces;

  Floats chains[kRows][kWide];
  PEERD_FOR_EACH_SUM chains[row][i] = Floats{};
  asm("" : : "r"(chains));  // They must stay in memory, or they would push the sums there.
#pragma GCC unroll 1
  for (Index subblock = 0; subblock < product.subblocks; ++subblock, levels.step()) {
    Bits sums[kRows][kWide] = {};
    PEERD_UNROLL
    for (Index start = 0; start < kSubblockQuads; start += How::kRunQuads) {
      Bits runs[kRows][kWide] = {};
      if (!How::kSmall && kDotBias)
        PEERD_FOR_EACH_SUM runs[row][i] += product.input(row, subblock).correction;
      PEERD_UNROLL
      for (Index quad = start; quad < start + How::kRunQuads; ++quad) {
        levels.fetch(quad);
        PEERD_FOR_EACH_SUM {
          const Bits weights = levels.read(quad, i);
          const Bits inputs = broadcast_quad(product.input(row, subblock).values + quad * kLaneColumns);
          runs[row][i] =
              How::kSmall ? dot_small(runs[row][i], weights, inputs) : dot(runs[row][i], weights, inputs);
          keep_in_register(runs[row][i]);
        }
        asm volatile("" ::: "memory");  // Loading ahead would push the sums out of the registers.
      }
      const Bits* scales = factors.scales[subblock * kScales + start * kScales / kSubblockQuads] + first;
      PEERD_FOR_EACH_SUM {
        const Bits scale = How::kScaled ? scales[i] : Bits{} + (How::kSmall ? kSmallOne : 1);
        sums[row][i] += How::kSmall ? scale_small(runs[row][i], scale) : runs[row][i] * scale;
      }
    }
    float input_scales[kRows];
    PEERD_UNROLL
    for (Index row = 0; row < kRows; ++row) input_scales[row] = product.input(row, subblock).scale;
    PEERD_FOR_EACH_SUM {
      Floats sum = __builtin_convertvector(Ints(sums[row][i]), Floats);
      if (!How::kScaled) sum *= factors.steps[subblock][first + i];
      chains[row][i] = fused(sum, broadcast(input_scales[row]), chains[row][i]);
    }
    asm volatile("" ::: "memory");
  }

  const Grid out = product.totals.from_column(tile * kLanes);
  Floats totals[kRows][kWide];
  PEERD_FOR_EACH_SUM {
    const Floats before = load(out[row] + i * kRegisterLanes);
    totals[row][i] =
        How::kScaled ? fused(chains[row][i], factors.steps[0][first + i], before) : before + chains[row][i];
  }
#pragma GCC unroll 1
  for (Index subblock = 0; How::kSmall && subblock < product.subblocks; ++subblock) {
    PEERD_UNROLL
    for (Index half = 0; half < kScales; ++half) {
      PEERD_FOR_EACH_SUM {
        const float sum = product.input(row, subblock).sums[kScales - 1 + half];
        totals[row][i] =
            fused(factors.offsets[subblock * kScales + half][first + i], broadcast(sum), totals[row][i]);
      }
    }
  }
  write_sums(totals, out, Write::kReplace);
}

// Takes between kFewest and kRows tokens through a panel, as many tiles at a time as the registers hold.
template <typename How, Index kFewest, Index kRows, typename Levels>
void multiply_superblock(const Levels& levels, const SuperblockProduct& product) {
  if constexpr (kRows > kFewest) {
    if (product.rows < kRows) return multiply_superblock<How, kFewest, kRows - 1>(levels, product);
  }
  constexpr Index kTiles = tiles_within(kIntegerAccumulators, kRows);
  for (Index tile = 0; tile < kPanelTiles; tile += kTiles)
    multiply_tiles<How, kTiles, kRows>(levels, product, tile);
}

// Shares the tokens evenly, with up to kRows in each share. `levels_of` takes a share's number.
template <typename How, Index kFewest, Index kRows, typename LevelsOf>
[[gnu::always_inline]] inline void multiply_shares(SuperblockProduct share, const LevelsOf& levels_of) {
  Index left = share.rows;
  for (Index index = 0, shares = divide_up(left, kRows); index < shares; ++index, left -= share.rows) {
    share.rows = divide_up(left, shares - index);
    multiply_superblock<How, kFewest, kRows>(levels_of(index), share);
    share.in = share.in.from_row(share.rows);
    share.totals = share.totals.from_row(share.rows);
  }
}

template <const GgufType& kType>
void multiply_gguf(const Matrix& matrix, Index panel, const Operand& in, Index rows, Grid out, Write write) {
  using How = SummingOf<kType>;
  using Rows = Superblock<kType>;
  // Up to this many tokens read the packed levels, two at a time. Unpacking them first pays only for more.
  constexpr Index kMostPacked = 6, kFewestShared = std::min<Index>(3, kMostIntegerRows - 1);
  constexpr Index kStepsBytes = Rows::kSteps * kPanelRows * Rows::kStepBytes;
  const Index tile_stride = matrix.stream_bytes();
  const Index next_bytes = divide_up(Rows::kBytes, kSubblocks * divide_up(rows, kMostIntegerRows));
  Factors factors;
  Bits levels[kSubblocks * kSubblockQuads * kPanelRegisters];
  alignas(64) float totals[kPassTokens * kPanelRows];
  std::fill_n(totals, rows * kPanelRows, 0.0f);

  Rows packed = Rows::at(matrix, panel * kPanelRows, 0);
  for (Index column = 0; column < matrix.columns();
       column += kSuperblockColumns, packed.lines += Rows::kBytes, packed.steps += kStepsBytes) {
    const Index left = matrix.columns() - column, subblocks = std::min(kSubblocks, left / kSubblockColumns);
    const SuperblockProduct product{
        factors, subblocks, in.subblocks.from_column(subblock_floats(column)), rows, {totals, kPanelRows}};
    prefetch(packed.steps + 2 * kStepsBytes, kStepsBytes);
    read_factors(packed, tile_stride, subblocks, factors);
    if (rows <= kMostPacked) {
      for (Index tile = 0; tile < kPanelTiles; ++tile) {
        prefetch(packed.lines + tile * tile_stride + kNearBytes, kType.factor_lines() * kLineBytes);
      }
      multiply_shares<How, 1, 2>(product, [&](Index) { return PackedLevels<kType>{packed, tile_stride}; });
    } else {
      unpack_levels(packed, tile_stride, subblocks, levels);
      const std::byte* next =
          left > kSuperblockColumns ? packed.lines + Rows::kBytes : fetched_ahead(matrix, panel, in, false);
      multiply_shares<How, kFewestShared, kMostIntegerRows>(product, [&](Index share) {
        return UnpackedLevels{levels, next + share * kSubblocks * next_bytes, tile_stride, next_bytes};
      });
    }
  }
  write_totals({totals, kPanelRows}, rows, out, write);
}
