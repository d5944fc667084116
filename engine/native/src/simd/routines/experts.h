// What a mixture of experts needs beside products.

inline void exponentials(float* values, Index size) {
  for (Index i = 0; i < size; i += kRegisterLanes) store(values + i, exponential(load(values + i)));
}

inline void add_weighted(const float* in, float weight, Index size, float* out) {
  for (Index i = 0; i < size; i += kRegisterLanes) {
    store(out + i, fused(load(in + i), broadcast(weight), load(out + i)));
  }
}

struct Clamped {
  Floats gate, sigmoid, factor;
};

inline Clamped clamp(Floats gate, Floats up, Clamping clamping) {
  const Floats limit = broadcast(clamping.limit), capped = smaller(limit, gate);
  return {capped, 1.0f / (1.0f + exponential(capped * -clamping.sharpness)),
          larger(-limit, smaller(limit, up)) + 1.0f};
}

inline void activate_clamped(Grid gate, Grid up, Index rows, Clamping clamping) {
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < kPanelRows; i += kRegisterLanes) {
      const Clamped clamped = clamp(load(gate[row] + i), load(up[row] + i), clamping);
      store(gate[row] + i, clamped.gate * clamped.sigmoid * clamped.factor);
    }
  }
}

inline void clamped_gradient(float* gate, float* up, const float* gradient, Index size, Clamping clamping) {
  const Floats limit = broadcast(clamping.limit);
  for (Index i = 0; i < size; i += kRegisterLanes) {
    const Floats gates = load(gate + i), ups = load(up + i);
    const Clamped clamped = clamp(gates, ups, clamping);
    const Floats gated = load(gradient + i) * clamped.sigmoid;
    const Floats slope = 1.0f + clamped.gate * clamping.sharpness * (1.0f - clamped.sigmoid);
    store(gate + i, gates > limit ? Floats{} : gated * clamped.factor * slope);
    store(up + i, larger(ups, -ups) > limit ? Floats{} : gated * clamped.gate);
  }
}

constexpr ExpertRoutines kExpertRoutines{exponentials, add_weighted, activate_clamped, clamped_gradient};
