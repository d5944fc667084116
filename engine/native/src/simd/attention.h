// Causal attention over a paged cache. Chunks start at fixed positions, and a position that a query cannot
// see weighs exactly zero, so a query's result does not depend on which others share its task.

// Weights that are not yet divided by their sum, each e^(score - peak).
struct Softmax {
  float peak, sum;
};

// Turns the first `visible` scores into weights, and the rest of the `count` into zeros.
inline Softmax weigh(float* scores, Index visible, Index count) {
  const Index padded = round_up(count, kLanes);
  for (Index i = visible; i < padded; ++i) scores[i] = -INFINITY;
  Floats peaks = load(scores);
  for (Index i = kRegisterLanes; i < padded; i += kRegisterLanes) peaks = larger(peaks, load(scores + i));
  float peak = peaks[0];
  PEERD_UNROLL
  for (Index lane = 1; lane < kRegisterLanes; ++lane) peak = peak > peaks[lane] ? peak : peaks[lane];

  Floats sums[kParts] = {};
  for (Index i = 0; i < padded; i += kLanes) {
    PEERD_UNROLL
    for (Index part = 0; part < kParts; ++part) {
      float* lanes = scores + i + part * kRegisterLanes;
      const Floats weights = exponential(load(lanes) - peak);
      store(lanes, weights);
      sums[part] += weights;
    }
  }
  return {peak, add_lanes(sums)};
}

// Folds one chunk's weighted values into those of the chunks before it.
inline void merge(Softmax& total, float* total_values, Softmax chunk, const float* chunk_values, Index size) {
  const float peak = total.peak > chunk.peak ? total.peak : chunk.peak;
  const Floats total_scale = exponential(broadcast(total.peak - peak));
  const Floats chunk_scale = exponential(broadcast(chunk.peak - peak));
  total = {peak, total.sum * total_scale[0] + chunk.sum * chunk_scale[0]};
  for (Index i = 0; i < size; i += kRegisterLanes) {
    store(total_values + i, fused(load(chunk_values + i), chunk_scale, load(total_values + i) * total_scale));
  }
}

inline const std::byte* bytes_of(const float* floats) { return reinterpret_cast<const std::byte*>(floats); }

// Scores the positions from `start` to `end`, and meanwhile fetches their values.
inline void score_chunk(const Attention& task, Index start, Index end, View queries, Index rows,
                        View scores) {
  for (Index position = start; position < end; position += kPagePositions) {
    const Index page = position / kPagePositions;
    const Index tiles = divide_up(std::min(end - position, Index{kPagePositions}), kLanes);
    compute<Float32Reader>({bytes_of(task.cache->keys(task.block, task.head, page)), tiles, kStepBytes,
                            task.head_size, kPagePositions * sizeof(float), queries, rows,
                            scores.from_column(position - start), Write::kReplace,
                            bytes_of(task.cache->values(task.block, task.head, page))});
  }
}

// Sums the weighted values from `start` to `end`, and meanwhile fetches the next chunk's keys.
inline void mix_chunk(const Attention& task, Index start, Index end, View weights, Index rows, View mixed) {
  const Index size = task.cache->value_size(), last = task.queries[task.count - 1].length - 1;
  for (Index position = start; position < end; position += kPagePositions) {
    const Index page = position / kPagePositions;
    const Index next_page = std::min(position + kChunkPositions, last) / kPagePositions;
    compute<Float32Reader>({bytes_of(task.cache->values(task.block, task.head, page)), size / kLanes,
                            kStepBytes, std::min(end - position, Index{kPagePositions}),
                            size * Index{sizeof(float)}, weights.from_column(position - start), rows, mixed,
                            position == start ? Write::kReplace : Write::kAdd,
                            bytes_of(task.cache->keys(task.block, task.head, next_page))});
  }
}

inline void attend(const Attention& task) {
  const Index size = task.cache->value_size(), longest = task.queries[task.count - 1].length;
  const View scores{task.scratch, kChunkPositions};
  const View queries{scores[kMostQueries], size};
  const View mixed{queries[kMostQueries], size};
  const View results{mixed[kMostQueries], size};
  Softmax totals[kMostQueries], chunks[kMostQueries];

  const float scale = 1.0f / std::sqrt(float(task.head_size));
  for (Index row = 0; row < task.count; ++row) {
    for (Index i = 0; i < task.head_size; ++i) queries[row][i] = task.queries[row].vector[i] * scale;
    std::memset(results[row], 0, size * sizeof(float));
    totals[row] = {-INFINITY, 0.0f};
  }
  Index first = 0;  // the queries before it have seen all that they can
  for (Index start = 0; start < longest; start += kChunkPositions) {
    const Index end = std::min(start + kChunkPositions, longest);
    while (task.queries[first].length <= start) ++first;
    score_chunk(task, start, end, {queries[first], size}, task.count - first, {scores[first], scores.stride});
    for (Index row = first; row < task.count; ++row) {
      chunks[row] = weigh(scores[row], std::min(task.queries[row].length, end) - start, end - start);
    }
    mix_chunk(task, start, end, {scores[first], scores.stride}, task.count - first, {mixed[first], size});
    for (Index row = first; row < task.count; ++row) {
      merge(totals[row], results[row], chunks[row], mixed[row], size);
    }
  }
  for (Index row = 0; row < task.count; ++row) {
    for (Index i = 0; i < task.head_size; ++i) task.queries[row].out[i] = results[row][i] / totals[row].sum;
  }
}
