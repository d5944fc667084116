// Reads the numbers of GGUF's types, as formats/gguf.h lays them out.

constexpr Index kPanelRegisters = kPanelRows / kRegisterLanes;
constexpr Index kSubblocks = kSuperblockColumns / kSubblockColumns;

// One quad of the numbers that are packed in `lines`, for a register of rows.
template <int kBits>
[[gnu::always_inline]] inline Bits read_quad(const std::byte* lines, Index quad) {
  constexpr std::uint32_t kEachByte = 0x01010101, kMask = (1 << kBits) - 1;
  const std::byte* line = lines + quad * kBits / 8 * kLineBytes;
  const int shift = quad * kBits % 8, found = 8 - shift;
  const Bits low = Bits(load(line)) >> shift & (kMask & 0xff >> shift) * kEachByte;
  if (found >= kBits) return low;
  return low | (Bits(load(line + kLineBytes)) << found & (kMask & 0xff << found) * kEachByte);
}

template <const GgufType& kType>
[[gnu::always_inline]] inline Bits read_levels(const std::byte* codes, Index quad) {
  const Bits read = read_quad<kType.code_bits>(codes, quad);
  if constexpr (kType.top >= 1 << kType.code_bits) return look_up(kType.levels, read);
  return read;
}

// A register of a matrix's rows, within one superblock's columns.
template <const GgufType& kType>
struct Superblock {
  static constexpr Index kBytes =
      kSuperblockColumns / kType.columns * kType.lines() * kLineBytes;  // in a tile
  static constexpr Index kSteps = kSuperblockColumns / kType.columns * kType.steps();
  static constexpr Index kStepBytes = sizeof(std::uint16_t);

  static Superblock at(const Matrix& matrix, Index row, Index index) {
    return {matrix.tile_of(row) + index * kBytes + row % kLanes * kLaneColumns,
            matrix.scale_of(row, index * kSteps)};
  }
  // The register that many after this one, which begins a tile.
  [[gnu::always_inline]] Superblock after(Index registers, Index tile_stride) const {
    return {lines + registers / kPieces * tile_stride + registers % kPieces * sizeof(Bits),
            steps + registers * kRegisterLanes * kStepBytes};
  }

  const std::byte* codes(Index subblock) const {
    return lines + (kType.factor_lines() + subblock * kType.code_bits) * kLineBytes;
  }
  [[gnu::always_inline]] Floats step(Index index) const {
    const std::byte* source = steps + index * kPanelRows * kStepBytes;
    return std::is_same_v<Superblock, Superblock<kMxfp4>> ? load_bfloat16(source) * 0.5f
                                                          : load_float16(source);
  }
  // The quad that holds this factor, and one of a quad's factors.
  [[gnu::always_inline]] Bits factors(Index index) const {
    return read_quad<kType.factor_bits>(lines, index / kLaneColumns);
  }
  [[gnu::always_inline]] static Floats factor(Bits quad, Index index) {
    return __builtin_convertvector(Ints(byte_of(quad, index % kLaneColumns)) - kType.scale_zero, Floats);
  }

  // These take the number of a stretch of columns that shares a scale.
  Floats slope(Index index) const {
    if constexpr (kType.factor_bits) return step(0) * factor(factors(index), index);
    return step(index * kType.steps());
  }
  Floats offset(Index index) const {
    if constexpr (kType.factor_bits) return -step(1) * factor(factors(kType.scales() + index), index);
    return step(2 * index + 1);
  }

  const std::byte *lines, *steps;
};

template <const GgufType& kType>
void unpack_gguf(const Matrix& matrix, Index row, Index group, Grid out) {
  for (Index lane = 0; lane < kLanes; lane += kRegisterLanes) {
#pragma GCC unroll 1
    for (Index first = 0; first < kGroupColumns; first += kRegisterLanes) {
      const Index column = group * kGroupColumns + first, within = column % kSuperblockColumns;
      Floats square[kRegisterLanes] = {};
      if (column < matrix.columns()) {
        const auto rows = Superblock<kType>::at(matrix, row + lane, column / kSuperblockColumns);
        const Floats slope = rows.slope(within / kType.scale_columns),
                     offset = kType.has_minimums() ? rows.offset(within / kType.scale_columns) : Floats{};
        for (Index i = 0; i < kRegisterLanes; i += kLaneColumns) {
          Bits levels = read_levels<kType>(rows.codes(within / kSubblockColumns),
                                           (within + i) % kSubblockColumns / kLaneColumns);
          for (Index byte = 0; byte < kLaneColumns; ++byte, levels >>= 8) {
            const Floats weight = slope * __builtin_convertvector(Ints(levels & 0xff) - kType.zero, Floats);
            square[i + byte] = kType.has_minimums() ? weight + offset : weight;
          }
        }
        transpose(square);
      }
      for (Index i = 0; i < kRegisterLanes; ++i) store(out[lane + i] + first, square[i]);
    }
  }
}
