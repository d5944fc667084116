// The norm and the activation.

inline void normalize(const float* in, const float* weight, Index size, float epsilon, float* out) {
  Floats squares[kPieces] = {};
  for (Index i = 0; i < size; i += kLanes) {
    PEERD_UNROLL
    for (Index piece = 0; piece < kPieces; ++piece) {
      const Floats value = load(in + i + piece * kRegisterLanes);
      squares[piece] = fused(value, value, squares[piece]);
    }
  }
  const float scale = 1.0f / std::sqrt(add_lanes(squares) / float(size) + epsilon);
  for (Index i = 0; i < round_up(size, kLanes); i += kRegisterLanes) {
    store(out + i, load(weight + i) * (load(in + i) * scale));
  }
}

inline void activate(Grid gate, Grid up, Index rows) {
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
      const Floats value = load(gate[row] + i);
      store(gate[row] + i, value / (1.0f + exponential(-value)) * load(up[row] + i));
    }
  }
}
