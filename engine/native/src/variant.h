// The operations that are compiled once for each instruction set. All variants give the same bits.
#pragma once

// The headers in simd/ include nothing themselves. What they need comes from here, before a variant
// turns its instructions on, so that no shared inline function is compiled with those.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

#include "cache.h"
#include "halves.h"
#include "matrix.h"

namespace peerd {

// Rows of floats, one for each token.
struct View {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
  View from_row(Index row) const { return {data + row * stride, stride}; }
  View from_column(Index column) const { return {data + column, stride}; }
};

// kContinue takes up the chains of an earlier product, as if its columns had come first in this one.
// Only the parts of a product use it; a Variant's callers may not.
enum class Write { kReplace, kAdd, kContinue };

struct Query {
  const float* vector;
  float* out;
  Index start, end;  // the positions that it sees
};

struct RowRange {
  Index first, end;
};

constexpr Index kMostQueries = 48;

// Queries that share one read of a key-value head, in the order of their positions.
struct Attention {
  const Cache* cache;
  Index block, head, head_size;
  const Query* queries;
  Index count;
  float* scratch;

  // Where the first chunk that any query sees begins, and where the last query's view ends.
  Index start() const { return queries[0].start / kChunkPositions * kChunkPositions; }
  Index end() const { return queries[count - 1].end; }
  // The queries that see any of the chunk that begins at `position`.
  RowRange seeing(Index position) const {
    RowRange rows{0, count};
    while (queries[rows.first].end <= position) ++rows.first;
    while (queries[rows.end - 1].start >= position + kChunkPositions) --rows.end;
    return rows;
  }

  // A query's partial result for one chunk: the weighted sum of values, then the terms of its softmax.
  static constexpr Index partial_floats(Index head_size) { return round_up(head_size, kLanes) + kLanes; }
  static constexpr Index scratch_floats(Index head_size) {
    return kMostQueries * (kChunkPositions + 3 * partial_floats(head_size));
  }
};

// One query head of one whole sequence, on the way back. A weight's slope is the gradient of that weight.
struct HeadAttention {
  View queries, keys, values, attended, gradient;
  // For each query: its largest score, the weight that this gets, and the weighted mean of its slopes.
  float *peaks, *shares, *mean_slopes;
  Index length, window, size;
  float* scratch;

  static constexpr Index scratch_floats(Index size) {
    return kPagePositions * (2 * kPagePositions + 3 * round_up(size, kLanes));
  }
};

struct Variant {
  const char* name;
  // Fills kPanelRows columns of `out`, for up to kPassTokens tokens. The matrix is float32 or float16.
  void (*multiply)(const Matrix& matrix, Index panel, View in, Index rows, View out, Write write);
  // The same for bfloat16. The inputs are times kCodeGain, and padded with zeros to whole bundles.
  void (*multiply_compact)(const Matrix& matrix, Index panel, View in, Index rows, View out, Write write);
  // The same for a quantised matrix. The inputs lie [group][kPassTokens].
  void (*multiply_quantized)(const Matrix& matrix, Index panel, const InputGroup* in, Index rows, View out,
                             Write write);
  // Takes whole groups of one token, and writes them kPassTokens apart.
  void (*quantize_inputs)(const float* in, Index groups, InputGroup* out);
  void (*quantize_int8)(const float* in, WeightGroup& out);
  void (*quantize_int4)(const float* in, WeightGroup& out);
  // Undoes the rotation of one group.
  void (*rotate_back)(float* values);
  // RMS norm. All three arrays are padded with zeros to whole lanes.
  void (*normalize)(const float* in, const float* weight, Index size, float epsilon, float* out);
  // gate = silu(gate) * up, on kPanelRows columns.
  void (*activate)(View gate, View up, Index rows);
  void (*attend)(const Attention& attention);
  // The same in two phases, so that threads can share one sequence. Partial results lie [chunk][query],
  // and chunks count from the attention's start.
  void (*attend_chunk)(const Attention& attention, Index chunk, View partials);
  void (*merge_chunks)(const Attention& attention, View partials);

  // The rest is for gradients. This fills one group of the columns of `in` times the dequantised matrix.
  void (*multiply_transposed)(const Matrix& matrix, Index group, View in, Index rows, View out, Write write);
  // Turns the gradient of the norm's output into that of `in`. Padded as for `normalize`.
  void (*norm_gradient)(const float* in, const float* weight, Index size, float epsilon, float* gradient);
  // Replaces `gate` and `up` by their gradients.
  void (*activation_gradient)(float* gate, float* up, const float* gradient, Index size);
  // Both take the page of positions from `first`. The second needs the terms that the first notes.
  void (*query_gradients)(const HeadAttention& head, Index first, View out);
  void (*add_key_gradients)(const HeadAttention& head, Index first, View keys, View values);
};

extern const Variant kAvx512Vnni, kAvx2, kNeon, kPortable;

// Those that this processor can run, best first.
std::vector<const Variant*> runnable_variants();
const Variant& variant_named(std::string_view name);

}  // namespace peerd
