// Takes a bounded number of tokens through blocks. It trusts its arguments: Model has checked them.
#pragma once

#include <vector>

#include "adapter.h"
#include "inputs.h"
#include "pool.h"
#include "variant.h"
#include "weights.h"

namespace peerd {

struct Token {
  Cache* cache;
  Index position;
  float* hidden;  // read before the blocks, written after them
};

class Pass {
 public:
  Pass(const Span& span, const Variant& variant, Pool& pool);

  // The tokens of one cache must be adjacent, at consecutive positions.
  void run_blocks(Index first_block, Index end_block, const Token* tokens, Index count);
  void run_head(const float* hidden, Index count, float* logits);

 private:
  // Rows with room for whole panels, and a line more so that they do not share the same cache sets.
  struct Buffer : View {
    Buffer(Index rows, Index columns);
    Mapping<float> memory;
  };

  // What a matrix multiplies.
  struct Inputs : Buffer {
    Inputs(const Span& span, const Variant& variant, Index columns);
    void encode(Index token) const { encoded.encode(token, (*this)[token], 0, columns); }
    Index columns;
    EncodedInputs encoded;
  };

  // Queries of one sequence, for every key-value head. They count through a head's group, token by token.
  struct QueryRange {
    Index first, end;
  };

  template <typename Task>
  void for_each_token(const Task& task);
  void load_token(Index token, const float* hidden);
  void plan_attention();
  void apply(const Linear& linear, Index panel, const Inputs& in, View out, Write write) const;
  void expect(std::initializer_list<const Matrix*> matrices);
  void normalize(const std::vector<float>& weight);
  void project_attention(const Block& block);
  void prepare_head(float* head, const std::vector<float>& norm, Index token, Index thread) const;
  void rotate_and_store(Index index);
  Attention attention_task(Index block, Index index, Index thread, Query* queries) const;
  void attend(Index block);
  void expand(const Block& block);
  void add_to_residual(const Linear& linear, const Inputs& in);
  View panel_scratch(Index thread) const;

  const Span& span_;
  const Shape& shape_;
  const Variant& variant_;
  Pool& pool_;
  const Token* tokens_ = nullptr;
  Index count_ = 0;
  std::vector<QueryRange> ranges_;
  Index most_chunks_ = 0, most_queries_ = 0;  // of any one range
  Buffer residual_, rotations_, queries_, keys_, values_, partials_;
  Inputs normed_, attended_, expanded_;
  Buffer scratch_;  // a row for each thread
  AdapterPass adapters_;
};

}  // namespace peerd
