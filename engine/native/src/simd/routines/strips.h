// Strips of a recurrent state. Each column is a lane, and one chain over ascending rows.

// The columns that are taken through all the rows at once.
constexpr Index kStripRegisters = 4, kStripColumns = kStripRegisters * kRegisterLanes;

inline void read_strip(const float* strip, const float* weights, Index rows, float* out) {
  constexpr Index kRegisters = std::min<Index>(8, kPanelRows / kRegisterLanes);
  for (Index column = 0; column < kPanelRows; column += kRegisters * kRegisterLanes) {
    Floats sums[kRegisters] = {};
    for (Index row = 0; row < rows; ++row) {
      const Floats weight = broadcast(weights[row]);
      PEERD_UNROLL
      for (Index i = 0; i < kRegisters; ++i) {
        sums[i] = fused(load(strip + row * kPanelRows + column + i * kRegisterLanes), weight, sums[i]);
      }
    }
    PEERD_UNROLL
    for (Index i = 0; i < kRegisters; ++i) store(out + column + i * kRegisterLanes, sums[i]);
  }
}

inline void write_strip(const float* from, float* to, float decay, const float* key, const float* value,
                        const float* weights, Index rows, float* out) {
  for (Index column = 0; column < kPanelRows; column += kStripColumns) {
    Floats values[kStripRegisters], sums[kStripRegisters] = {};
    PEERD_UNROLL
    for (Index i = 0; i < kStripRegisters; ++i) values[i] = load(value + column + i * kRegisterLanes);
    for (Index row = 0; row < rows; ++row) {
      const Floats share = broadcast(key[row]), weight = broadcast(weights[row]);
      PEERD_UNROLL
      for (Index i = 0; i < kStripRegisters; ++i) {
        const Index at = row * kPanelRows + column + i * kRegisterLanes;
        const Floats state = fused(share, values[i], load(from + at) * decay);
        store(to + at, state);
        sums[i] = fused(state, weight, sums[i]);
      }
    }
    PEERD_UNROLL
    for (Index i = 0; i < kStripRegisters; ++i) store(out + column + i * kRegisterLanes, sums[i]);
  }
}

inline void add_strip_products(const float* strip, const float* value, Index rows, float* out) {
  for (Index row = 0; row < rows; ++row)
    out[row] += sum_of_products(strip + row * kPanelRows, value, kPanelRows);
}
