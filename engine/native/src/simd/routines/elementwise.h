// The norm and the activations.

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

// GELU is x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = kGeluLinear * 0.044715f;

inline Floats logistic(Floats x) { return 1.0f / (1.0f + exponential(-x)); }
inline Floats gelu_share(Floats x) { return logistic(x * (kGeluLinear + kGeluCubic * (x * x))); }

inline void activate_gelu(Grid gate, Grid up, Index rows) {
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
      const Floats value = load(gate[row] + i);
      store(gate[row] + i, value * gelu_share(value) * load(up[row] + i));
    }
  }
}

inline void sigmoid(float* values, Index size) {
  Index i = 0;
  for (; i + kRegisterLanes <= size; i += kRegisterLanes) store(values + i, logistic(load(values + i)));
  for (; i < size; ++i) values[i] = logistic(broadcast(values[i]))[0];
}
