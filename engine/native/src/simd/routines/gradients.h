// The gradients of the norm, the activations and attention.

// Both arrays are padded with zeros to whole lanes.
inline float sum_of_products(const float* a, const float* b, Index size) {
  Floats sums[kPieces] = {};
  for (Index i = 0; i < size; i += kLanes) {
    PEERD_UNROLL
    for (Index piece = 0; piece < kPieces; ++piece) {
      const Index at = i + piece * kRegisterLanes;
      sums[piece] = fused(load(a + at), load(b + at), sums[piece]);
    }
  }
  return add_lanes(sums);
}

inline void norm_gradient(const float* in, const float* weight, Index size, float epsilon, float* gradient) {
  const Index padded = round_up(size, kLanes);
  for (Index i = 0; i < padded; i += kRegisterLanes)
    store(gradient + i, load(gradient + i) * load(weight + i));
  const float variance = sum_of_products(in, in, size) / float(size) + epsilon;
  const float along = sum_of_products(in, gradient, size) / float(size) / variance;
  const float scale = 1.0f / std::sqrt(variance);
  for (Index i = 0; i < padded; i += kRegisterLanes) {
    store(gradient + i, (load(gradient + i) - load(in + i) * along) * scale);
  }
}

inline void activation_gradient(float* gate, float* up, const float* gradient, Index size) {
  for (Index i = 0; i < size; i += kRegisterLanes) {
    const Floats value = load(gate + i), sigmoid = 1.0f / (1.0f + exponential(-value));
    const Floats gated = load(gradient + i) * sigmoid;
    store(gate + i, gated * load(up + i) * (1.0f + value * (1.0f - sigmoid)));
    store(up + i, gated * value);
  }
}

inline void gelu_gradient(float* gate, float* up, const float* gradient, Index size) {
  for (Index i = 0; i < size; i += kRegisterLanes) {
    const Floats value = load(gate + i), share = gelu_share(value), gated = load(gradient + i) * share;
    const Floats steepness = kGeluLinear + 3 * kGeluCubic * (value * value);
    store(gate + i, gated * load(up + i) * (1.0f + value * (1.0f - share) * steepness));
    store(up + i, gated * value);
  }
}

// Attention is cut into squares of a page of queries by a page of keys, whose weights are computed again
// each time that they are needed. So it takes the same scratch memory at any length.
struct Square {
  explicit Square(const HeadAttention& head)
      : size(head.size),
        padded(round_up(size, kLanes)),
        weights{head.scratch, kPagePositions},
        slopes{weights[kPagePositions], kPagePositions},
        turned{slopes[kPagePositions], kPagePositions},
        sums{{turned[padded], padded}, {turned[2 * padded], padded}} {}

  // out[i][j] = the dot product of left[i] and right[j]
  [[gnu::noinline]] void compare(Grid left, Index rows, Grid right, Index columns, Grid out) const {
    for (Index first = 0; first < round_up(columns, kLanes); first += kRegisterLanes) {
      for (Index dimension = 0; dimension < size; dimension += kRegisterLanes) {
        Floats square[kRegisterLanes];
        PEERD_UNROLL
        for (Index i = 0; i < kRegisterLanes; ++i) {
          square[i] = load(right[std::min(first + i, columns - 1)] + dimension);
        }
        transpose(square);
        PEERD_UNROLL
        for (Index i = 0; i < kRegisterLanes; ++i) store(turned[dimension + i] + first, square[i]);
      }
    }
    multiply_floats(left, rows, turned, size, columns, out, Write::kReplace);
  }

  Index size, padded;
  Grid weights, slopes, turned, sums[2];
};

inline void query_gradients(const HeadAttention& head, Index first, Grid out) {
  const Square square(head);
  const Grid partial = square.sums[0], total = square.sums[1];
  const Index size = head.size, rows = std::min(kPagePositions, head.length - first);
  const float scale = head.scale;
  Softmax softmaxes[kPagePositions], totals[kPagePositions];
  for (Index row = 0; row < rows; ++row) {
    totals[row] = before_any_position(head.sink);
    std::fill_n(total[row], square.padded, 0.0f);
    float mean = 0;
    for (Index i = 0; i < size; ++i) mean += head.gradient[first + row][i] * head.attended[first + row][i];
    head.mean_slopes[first + row] = mean;
  }
  const Index earliest = std::max<Index>(0, first + 1 - head.window) / kPagePositions * kPagePositions;
  for (Index start = earliest; start <= first; start += kPagePositions) {
    const Index keys = std::min(kPagePositions, head.length - start);
    const Index seeing = std::min(rows, start + keys - 1 + head.window - first);
    square.compare(head.queries.from_row(first), seeing, head.keys.from_row(start), keys, square.weights);
    square.compare(head.gradient.from_row(first), seeing, head.values.from_row(start), keys, square.slopes);
    for (Index row = 0; row < seeing; ++row) {
      float *weights = square.weights[row], *slopes = square.slopes[row];
      const Index end = first + row + 1 - start;
      for (Index i = 0; i < keys; i += kRegisterLanes) store(weights + i, load(weights + i) * scale);
      softmaxes[row] = weigh(weights, end - head.window, std::min(end, keys), keys);
      for (Index i = 0; i < keys; i += kRegisterLanes) {
        store(slopes + i, load(weights + i) * (load(slopes + i) - head.mean_slopes[first + row]));
      }
    }
    multiply_floats(square.slopes, seeing, head.keys.from_row(start), keys, size, partial, Write::kReplace);
    for (Index row = 0; row < seeing; ++row) {
      merge(totals[row], total[row], softmaxes[row], partial[row], square.padded);
    }
  }
  for (Index row = 0; row < rows; ++row) {
    head.peaks[first + row] = totals[row].peak;
    const float share = head.shares[first + row] = 1.0f / totals[row].sum;
    for (Index i = 0; i < size; ++i) out[row][i] = total[row][i] * (share * scale);
  }
}

inline void add_key_gradients(const HeadAttention& head, Index first, Grid keys_out, Grid values_out) {
  const Square square(head);
  const Grid keys = square.sums[0], values = square.sums[1];
  const Index size = head.size, rows = std::min(kPagePositions, head.length - first);
  const float scale = head.scale;
  const Index end = std::min(head.length, first + rows - 1 + head.window);
  for (Index start = first; start < end; start += kPagePositions) {
    const Index queries = std::min(kPagePositions, end - start);
    square.compare(head.keys.from_row(first), rows, head.queries.from_row(start), queries, square.weights);
    square.compare(head.values.from_row(first), rows, head.gradient.from_row(start), queries, square.slopes);
    for (Index row = 0; row < rows; ++row) {
      float *weights = square.weights[row], *slopes = square.slopes[row];
      const Index own = first + row - start;
      for (Index i = 0; i < own; ++i) weights[i] = -INFINITY;
      for (Index i = std::max<Index>(0, own + head.window); i < queries; ++i) weights[i] = -INFINITY;
      for (Index i = 0; i < queries; i += kRegisterLanes) {
        const Floats weight = exponential(load(weights + i) * scale - load(head.peaks + start + i)) *
                              load(head.shares + start + i);
        store(weights + i, weight);
        store(slopes + i, weight * (load(slopes + i) - load(head.mean_slopes + start + i)));
      }
    }
    const Write write = start == first ? Write::kReplace : Write::kAdd;
    multiply_floats(square.slopes, rows, head.queries.from_row(start), queries, size, keys, write);
    multiply_floats(square.weights, rows, head.gradient.from_row(start), queries, size, values, write);
  }
  for (Index row = 0; row < rows; ++row) {
    for (Index i = 0; i < size; ++i) keys_out[row][i] += keys[row][i] * scale;
    for (Index i = 0; i < size; ++i) values_out[row][i] += values[row][i];
  }
}
