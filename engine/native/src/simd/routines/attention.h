// Causal attention over a paged cache. Chunks start at fixed positions, and a position that a query cannot
// see weighs exactly zero, so a query's result does not depend on which others share its task.

// Weights that are not yet divided by their sum, each e^(score - peak).
struct Softmax {
  float peak, sum;
};

inline Softmax before_any_position(float sink) { return {sink, sink == -INFINITY ? 0.0f : 1.0f}; }

// Turns the scores from `first` to `end` into weights, and the rest of the `count` into zeros.
inline Softmax weigh(float* scores, Index first, Index end, Index count) {
  const Index padded = round_up(count, kLanes);
  for (Index i = 0; i < first; ++i) scores[i] = -INFINITY;
  for (Index i = end; i < padded; ++i) scores[i] = -INFINITY;
  Floats peaks = load(scores);
  for (Index i = kRegisterLanes; i < padded; i += kRegisterLanes) peaks = larger(peaks, load(scores + i));
  const float peak = fold_lanes<Larger>(peaks);

  Floats sums[kPieces] = {};
  for (Index i = 0; i < padded; i += kLanes) {
    PEERD_UNROLL
    for (Index piece = 0; piece < kPieces; ++piece) {
      float* lanes = scores + i + piece * kRegisterLanes;
      const Floats weights = exponential(load(lanes) - peak);
      store(lanes, weights);
      sums[piece] += weights;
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

inline void multiply_cached(const KeyValues& cached, const Product& product) {
  cached.float16 ? compute<CachedFloat16Reader>(product) : compute<Float32Reader>(product);
}

// Multiplies each of a page's positions by the factor that its key or value was stored without.
inline void rescale(const float* factors, Index tiles, Grid grid, Index rows) {
  if (!factors) return;
  Floats largest{};
  for (Index i = 0; i < tiles * kLanes; i += kRegisterLanes) largest = larger(largest, load(factors + i));
  if (fold_lanes<Larger>(largest) == 1) return;
  for (Index i = 0; i < tiles * kLanes; i += kRegisterLanes) {
    for (Index row = 0; row < rows; ++row) store(grid[row] + i, load(grid[row] + i) * load(factors + i));
  }
}

// Scores the positions from `start` to `end`, and meanwhile fetches their values.
inline void score_chunk(const AttentionTask& task, Index start, Index end, Grid queries, Index rows,
                        Grid scores) {
  const Index bytes = task.cached.number_bytes();
  for (Index position = start; position < end; position += kPagePositions) {
    const HeadPage page = task.cached.head_page(task.head, position / kPagePositions);
    const Index tiles = divide_up(std::min(end - position, Index{kPagePositions}), kLanes);
    const Grid out = scores.from_column(position - start);
    if (page.key_factors) prefetch(page.key_factors, 2 * kPagePositions * sizeof(float));
    multiply_cached(task.cached, {page.keys, tiles, kLanes * bytes, task.cached.head_size,
                                  kPagePositions * bytes, queries, rows, out, Write::kReplace, page.values});
    rescale(page.key_factors, tiles, out, rows);
  }
}

// Sums the weighted values from `start` to `end`, and meanwhile fetches the next chunk's keys.
inline void mix_chunk(const AttentionTask& task, Index start, Index end, Grid weights, Index rows,
                      Grid mixed) {
  const Index size = task.cached.value_size(), bytes = task.cached.number_bytes();
  const Index last = task.end() - 1;
  for (Index position = start; position < end; position += kPagePositions) {
    const HeadPage page = task.cached.head_page(task.head, position / kPagePositions);
    const Index next_page = std::min(position + kChunkPositions, last) / kPagePositions;
    const Index count = std::min(end - position, Index{kPagePositions});
    const Grid in = weights.from_column(position - start);
    rescale(page.value_factors, divide_up(count, kLanes), in, rows);
    multiply_cached(task.cached, {page.values, size / kLanes, kLanes * bytes, count, size * bytes, in, rows,
                                  mixed, position == start ? Write::kReplace : Write::kAdd,
                                  task.cached.head_page(task.head, next_page).keys});
  }
}

// The layout of a task's scratch memory. Rows of `mixed` and `results` are partial results.
struct AttentionScratch {
  explicit AttentionScratch(const AttentionTask& task)
      : scores{task.scratch, kChunkPositions},
        queries{scores[kMostQueries], AttentionTask::partial_floats(task.cached.head_size)},
        mixed{queries[kMostQueries], queries.stride},
        results{mixed[kMostQueries], queries.stride} {}

  Grid scores, queries, mixed, results;
};

inline void scale_queries(const AttentionTask& task) {
  const Grid queries = AttentionScratch(task).queries;
  const float scale = task.scale;
  for (Index row = 0; row < task.count; ++row) {
    for (Index i = 0; i < task.cached.head_size; ++i) queries[row][i] = task.queries[row].vector[i] * scale;
  }
}

// Gives a partial result to each query that sees any of the chunk.
inline void weigh_chunk(const AttentionTask& task, Index start, Grid partials) {
  const AttentionScratch space(task);
  const Index end = std::min(start + kChunkPositions, task.end());
  const auto [first, end_row] = task.seeing(start);
  const Index rows = end_row - first;
  score_chunk(task, start, end, space.queries.from_row(first), rows, space.scores.from_row(first));
  for (Index row = first; row < end_row; ++row) {
    const Query& query = task.queries[row];
    const Softmax softmax = weigh(space.scores[row], query.start - start, query.end - start, end - start);
    std::memcpy(partials[row] + task.cached.value_size(), &softmax, sizeof softmax);
  }
  mix_chunk(task, start, end, space.scores.from_row(first), rows, partials.from_row(first));
}

// Merges each chunk's partial results in order, and writes out their sums.
template <typename PartialsOf>
void merge_all(const AttentionTask& task, const PartialsOf& partials_of) {
  const Index size = task.cached.value_size();
  const Grid results = AttentionScratch(task).results;
  Softmax totals[kMostQueries];
  for (Index row = 0; row < task.count; ++row) {
    std::memset(results[row], 0, size * sizeof(float));
    totals[row] = before_any_position(task.queries[row].sink);
  }
  for (Index start = task.start(); start < task.end(); start += kChunkPositions) {
    const Grid partials = partials_of(start);
    const Range rows = task.seeing(start);
    for (Index row = rows.first; row < rows.end; ++row) {
      merge(totals[row], results[row], read<Softmax>(partials[row] + size), partials[row], size);
    }
  }
  for (Index row = 0; row < task.count; ++row) {
    for (Index i = 0; i < task.cached.head_size; ++i)
      task.queries[row].out[i] = results[row][i] / totals[row].sum;
  }
}

inline void attend(const AttentionTask& task) {
  const Grid mixed = AttentionScratch(task).mixed;
  scale_queries(task);
  merge_all(task, [&](Index start) {
    weigh_chunk(task, start, mixed);
    return mixed;
  });
}

inline void attend_chunk(const AttentionTask& task, Index chunk, Grid partials) {
  const Index start = task.start() + chunk * kChunkPositions;
  if (start >= task.end()) return;
  scale_queries(task);
  weigh_chunk(task, start, partials.from_row(chunk * task.count));
}

inline void merge_chunks(const AttentionTask& task, Grid partials) {
  merge_all(task, [&](Index start) {
    return partials.from_row((start - task.start()) / kChunkPositions * task.count);
  });
}
