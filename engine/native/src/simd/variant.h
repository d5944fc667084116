// The routines that are compiled once for each instruction set. All variants give the same bits.
#pragma once

// The headers in routines/ and products/ include nothing themselves. What they need comes from here, before a
// variant turns its instructions on, so that no shared inline function is compiled with those.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/halves.h"
#include "base/prefetch.h"
#include "formats/matrix.h"
#include "simd/key_values.h"

namespace peerd {

struct Query {
  const float* vector;
  float* out;
  Index start, end;  // the positions that it sees
  float sink;        // the score of one more position, whose value is zero; or -INFINITY
};

constexpr Index kMostQueries = 48;

// Queries that share one read of a key-value head, in the order of their positions.
struct AttentionTask {
  KeyValues cached;
  Index head;
  const Query* queries;
  Index count;
  float scale;  // of scores
  float* scratch;

  // Where the first chunk that any query sees begins, and where the last query's positions end.
  Index start() const { return queries[0].start / kChunkPositions * kChunkPositions; }
  Index end() const { return queries[count - 1].end; }
  // The queries that see any of the chunk that begins at `position`.
  Range seeing(Index position) const {
    Range rows{0, count};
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
  Grid queries, keys, values, attended, gradient;
  // For each query: its largest score, the weight that this gets, and the weighted mean of its slopes.
  float *peaks, *shares, *mean_slopes;
  Index length, window, size;
  float scale, sink;  // see `AttentionTask` and `Query`
  float* scratch;

  static constexpr Index scratch_floats(Index size) {
    return kPagePositions * (2 * kPagePositions + 3 * round_up(size, kLanes));
  }
};

// These take a strip of a recurrent state: `rows` rows of kPanelRows floats.
struct StripRoutines {
  // Sums the rows, each times its weight.
  void (*read)(const float* strip, const float* weights, Index rows, float* out);
  // to[row] = decay * from[row] + key[row] * value. Then it reads that with `weights`. It may work in place.
  void (*write)(const float* from, float* to, float decay, const float* key, const float* value,
                const float* weights, Index rows, float* out);
  // Adds to `out` each row's product with `value`.
  void (*add_products)(const float* strip, const float* value, Index rows, float* out);
};

// The activation gate * sigmoid(sharpness * gate) * (up + 1), with gate below `limit` and up within it.
struct Clamping {
  float limit, sharpness;
};

// Arrays are padded to whole lanes.
struct ExpertRoutines {
  void (*exponentials)(float* values, Index size);
  void (*add_weighted)(const float* in, float weight, Index size, float* out);
  // Like `activate` and `activation_gradient` below.
  void (*activate_clamped)(Grid gate, Grid up, Index rows, Clamping clamping);
  void (*clamped_gradient)(float* gate, float* up, const float* gradient, Index size, Clamping clamping);
};

struct Variant {
  const char* name;
  std::array<FormatRoutines, kFormatCount> formats;
  // Takes whole groups of one token, and writes them kPassTokens apart.
  void (*quantize_inputs)(const float* in, Index groups, InputGroup* out);
  // RMS norm. All three arrays are padded with zeros to whole lanes.
  void (*normalize)(const float* in, const float* weight, Index size, float epsilon, float* out);
  // gate = silu(gate) * up, on kPanelRows columns.
  void (*activate)(Grid gate, Grid up, Index rows);
  // The same with GELU, in its tanh form.
  void (*activate_gelu)(Grid gate, Grid up, Index rows);
  // In place, and it touches no padding.
  void (*sigmoid)(float* values, Index size);
  void (*attend)(const AttentionTask& task);
  // The same in two phases, so that threads can share one sequence. Partial results lie [chunk][query],
  // and chunks count from the attention's start.
  void (*attend_chunk)(const AttentionTask& task, Index chunk, Grid partials);
  void (*merge_chunks)(const AttentionTask& task, Grid partials);

  // The rest is for gradients. This fills one group of the columns of `in` times the dequantised matrix.
  void (*multiply_transposed)(const Matrix& matrix, Index group, Grid in, Index rows, Grid out, Write write);
  // Turns the gradient of the norm's output into that of `in`. Padded as for `normalize`.
  void (*norm_gradient)(const float* in, const float* weight, Index size, float epsilon, float* gradient);
  // Replaces `gate` and `up` by their gradients.
  void (*activation_gradient)(float* gate, float* up, const float* gradient, Index size);
  void (*gelu_gradient)(float* gate, float* up, const float* gradient, Index size);
  // Both take the page of positions from `first`. The second needs the terms that the first notes.
  void (*query_gradients)(const HeadAttention& head, Index first, Grid out);
  void (*add_key_gradients)(const HeadAttention& head, Index first, Grid keys, Grid values);

  // Takes whole subblocks of one token.
  void (*quantize_subblocks)(const float* in, Index columns, float* encoded) = nullptr;
  ExpertRoutines experts{};
  StripRoutines strips{};

  const FormatRoutines& of(const Matrix& matrix) const { return formats[index_of(matrix.format())]; }
};

extern const Variant kAvx512Vnni, kAvx2, kNeon, kPortable;

// Those that this processor can run, best first.
std::vector<const Variant*> runnable_variants();
const Variant& variant_named(std::string_view name);

}  // namespace peerd
