// The product in floats, under exact weights, keys and values. Each lane of each result is a single chain
// of fused multiply-adds over ascending columns, so no way of grouping tiles or tokens changes a bit.

// A slab is the next kColumns columns of a tile, in kLines cache lines. A reader widens one register of one
// of those columns.
struct Float32Reader {
  static constexpr Index kColumns = 1, kLines = 1;
  static Floats read(const std::byte* slab, Index, Index piece) {
    return load(slab + piece * sizeof(Floats));
  }
};

struct Float16Reader {
  static constexpr Index kColumns = 2, kLines = 1;
  static Floats read(const std::byte* slab, Index column, Index piece) {
    return load_float16(slab + (column * kLanes + piece * kRegisterLanes) * 2);
  }
};

// For the cache, whose slabs are single columns.
struct CachedFloat16Reader : Float16Reader {
  static constexpr Index kColumns = 1;
};

// out[row][tile * kLanes + lane] = sum over columns of in[row][column] * tile[column][lane]
struct Product {
  const std::byte* first_tile;
  Index tiles, tile_stride;  // strides are in bytes
  Index slabs, slab_stride;
  Grid in;
  Index rows;
  Grid out;
  Write write;
  const std::byte* next;  // laid out like first_tile and needed soon: it is fetched along the way
};

// Adds the outer product of a column of weights and of inputs. Registers hold whichever is the shorter.
template <typename Reader, Index kRows, Index kWide>
[[gnu::always_inline]] inline void add_column(Floats (&sums)[kRows][kWide], const std::byte* slab,
                                              Index tile_stride, Index column, const float* in,
                                              Index in_stride) {
  if constexpr (kRows < kWide) {
    Floats values[kRows];
    PEERD_UNROLL
    for (Index row = 0; row < kRows; ++row) values[row] = broadcast(in[row * in_stride]);
    PEERD_UNROLL
    for (Index i = 0; i < kWide; ++i) {
      const Floats weight = Reader::read(slab + i / kPieces * tile_stride, column, i % kPieces);
      PEERD_UNROLL
      for (Index row = 0; row < kRows; ++row) sums[row][i] = fused(weight, values[row], sums[row][i]);
    }
  } else {
    Floats weights[kWide];
    PEERD_UNROLL
    for (Index i = 0; i < kWide; ++i)
      weights[i] = Reader::read(slab + i / kPieces * tile_stride, column, i % kPieces);
    PEERD_UNROLL
    for (Index row = 0; row < kRows; ++row) {
      const Floats value = broadcast(in[row * in_stride]);
      PEERD_UNROLL
      for (Index i = 0; i < kWide; ++i) sums[row][i] = fused(weights[i], value, sums[row][i]);
    }
  }
}

template <Index kRows, Index kWide>
[[gnu::always_inline]] inline void write_sums(const Floats (&sums)[kRows][kWide], Grid out, Write write) {
  PEERD_UNROLL
  for (Index row = 0; row < kRows; ++row) {
    PEERD_UNROLL
    for (Index i = 0; i < kWide; ++i) {
      float* target = out[row] + i * kRegisterLanes;
      store(target, write == Write::kAdd ? load(target) + sums[row][i] : sums[row][i]);
    }
  }
}

inline void write_totals(Grid totals, Index rows, Grid out, Write write) {
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
      const Floats total = load(totals[row] + i);
      store(out[row] + i, write == Write::kAdd ? load(out[row] + i) + total : total);
    }
  }
}

// The most tiles, of a panel's four, whose sums for `rows` tokens fit in `registers`.
constexpr Index tiles_within(Index registers, Index rows) {
  const Index room = registers / (rows * kPieces);
  return room >= 4 ? 4 : room >= 2 ? 2 : 1;
}

// Keeps the sums of kTiles tiles and kRows tokens in registers.
template <typename Reader, Index kTiles, Index kRows>
[[gnu::noinline]] void multiply_in_registers(const Product& product, Index tile, Index next_stride) {
  const Index tile_stride = product.tile_stride, slab_stride = product.slab_stride;
  const Index in_stride = product.in.stride;
  const std::byte* slab = product.first_tile + tile * tile_stride;
  const std::byte* next = product.next + tile * tile_stride;
  const Grid out = product.out.from_column(tile * kLanes);
  const float* in = product.in.data;
  const float* const in_end = in + product.slabs * Reader::kColumns;

  constexpr Index kWide = kTiles * kPieces;
  Floats sums[kRows][kWide];
  PEERD_UNROLL
  for (Index row = 0; row < kRows; ++row) {
    PEERD_UNROLL
    for (Index i = 0; i < kWide; ++i) {
      sums[row][i] = product.write == Write::kContinue ? load(out[row] + i * kRegisterLanes) : Floats{};
    }
  }
  for (; in != in_end; in += Reader::kColumns, slab += slab_stride, next += next_stride) {
    PEERD_UNROLL
    for (Index column = 0; column < Reader::kColumns; ++column) {
      if (column % 2 == 0 && column / 2 < Reader::kLines) {  // spread out, as bursts would stall
        PEERD_UNROLL
        for (Index i = 0; i < kTiles; ++i) prefetch(next + i * tile_stride + column / 2 * kLineBytes);
      }
      add_column<Reader>(sums, slab, tile_stride, column, in + column, in_stride);
      // Makes the next column load its weights again. Only few sums leave registers for holding a pair.
      if ((kRows + 2) * kWide > kAccumulators || column % 2) asm volatile("" ::: "memory");
    }
  }
  write_sums(sums, out, product.write);
}

// Takes up to kMostRows tokens through all the tiles, as many at a time as the registers hold.
template <typename Reader, Index kRows = kMostRows>
void multiply_group(const Product& group, Index next_stride) {
  if constexpr (kRows > 1) {
    if (group.rows < kRows) return multiply_group<Reader, kRows - 1>(group, next_stride);
  }
  constexpr Index kTiles = tiles_within(kAccumulators, kRows);
  Index tile = 0;
  for (; tile + kTiles <= group.tiles; tile += kTiles) {
    multiply_in_registers<Reader, kTiles, kRows>(group, tile, next_stride);
  }
  for (; tile < group.tiles; ++tile) multiply_in_registers<Reader, 1, kRows>(group, tile, next_stride);
}

// Splits the tokens into even groups. Each fetches its share of `next`, so memory works all the while.
template <typename Multiply>
void for_each_group(const Product& product, const Multiply& multiply) {
  constexpr Index kBestRows = kMostRows < 6 ? kMostRows : 6;  // the fewest loads for each multiply-add
  const Index groups = product.rows <= kMostRows ? 1 : divide_up(product.rows, kBestRows);
  const Index next_stride = product.slab_stride / groups;
  Product group = product;
  for (Index index = 0, row = 0; index < groups; ++index, row += group.rows) {
    group.rows = divide_up(product.rows - row, groups - index);
    group.in.data = product.in[row];
    group.out.data = product.out[row];
    group.next = product.next + index * product.slabs * next_stride;
    multiply(group, next_stride);
  }
}

template <typename Reader>
void compute(const Product& product) {
  for_each_group(product,
                 [](const Product& group, Index next_stride) { multiply_group<Reader>(group, next_stride); });
}

// out = in * tiles, where `tiles` has `slabs` rows of `columns` floats. It writes whole tiles of columns.
[[gnu::noinline]] inline void multiply_floats(Grid in, Index rows, Grid tiles, Index slabs, Index columns,
                                              Grid out, Write write) {
  const auto* first = reinterpret_cast<const std::byte*>(tiles.data);
  compute<Float32Reader>({first, divide_up(columns, kLanes), kLineBytes, slabs,
                          tiles.stride * Index{sizeof(float)}, in, rows, out, write, first});
}

// A single group only has to hide the memory's latency. Several have the time to fetch the next panel.
inline const std::byte* fetched_ahead(const Matrix& matrix, Index panel, const Operand& in, bool single) {
  return single ? matrix.panel(panel) + kNearBytes : in.next ? in.next : matrix.panel(panel + 1);
}

inline Product product_of(const Matrix& matrix, Index panel, const Operand& operand, Grid in, Index rows,
                          Grid out, Write write) {
  const std::byte* tiles = matrix.panel(panel);
  const std::byte* next = fetched_ahead(matrix, panel, operand, rows <= kMostRows);
  return {tiles, kPanelTiles, matrix.stream_bytes(), matrix.lines(), kLineBytes, in, rows, out, write, next};
}

template <typename Reader>
void multiply_plain(const Matrix& matrix, Index panel, const Operand& in, Index rows, Grid out, Write write) {
  Product product = product_of(matrix, panel, in, in.plain, rows, out, write);
  // A router's one panel may be mostly padding, which is not worth reading.
  if (write == Write::kReplace && matrix.rows() <= kPanelRows / 2) {
    product.tiles = divide_up(matrix.rows(), kLanes);
    for (Index row = 0; row < rows; ++row) std::fill_n(out[row], kPanelRows, 0.0f);
  }
  compute<Reader>(product);
}
