// Takes whole sequences through one block at a time, forward and back, in stages short enough to let other
// calls run between. Forward stages give the very bits that Pass gives.
#pragma once

#include "inputs.h"
#include "model.h"

namespace peerd {

// In their order. Each must be done for all rows, first to last, before the next begins.
enum class Stage { kAttend, kExpand, kOutput, kDownBack, kExpandBack, kQueriesBack, kKeysBack, kInputBack };

class Backward {
 public:
  // A record takes `record` bytes for each token. The rest is what one of these objects takes.
  struct Bytes {
    Index record, token, fixed;
  };

  static Bytes bytes(const Model::Parts& model);

  Backward(const Model::Parts& model, const std::vector<Index>& lengths);

  // Works on the rows `first:end`. `record` holds the block's activations, which the way back uses up.
  // `hidden` has all rows: kAttend reads the block's input there and kOutput writes its output, kDownBack
  // reads the output's gradient and kInputBack writes the input's.
  void run(Stage stage, Index block, Array<float> record, Array<float> hidden, Index first, Index end);

 private:
  // Hands out rows with room for whole panels, and a line more so that they do not share cache sets.
  struct Layout {
    View take(Index columns);
    float* memory;
    Index rows, used = 0;
  };

  // What the way back needs of a block. Queries and keys are as projected, before norms and RoPE.
  struct Record {
    static Record in(Layout& layout, const Shape& shape);
    View input, queries, keys, values, attended, middle, gate, up;
  };

  struct Working {
    static Working in(Layout& layout, const Shape& shape);
    View residual, normed, expanded, queries, keys, rotations;
    View attended_gradient, query_gradient, key_gradient, value_gradient, softmaxes;
  };

  // Where a row's sequence lies.
  struct Place {
    Index start, length;
  };

  struct Term {
    const Linear& linear;
    View rows;
  };

  void attend(const float* hidden);
  void attend_within(Index first, Index end);
  void expand();
  void output(float* hidden);
  void down_back(const float* hidden);
  void expand_back();
  void queries_back();
  void keys_back();
  void input_back(float* hidden);

  template <typename Task>
  void for_each_row(const Task& task);
  template <typename Task>
  void for_each_page(Index heads, const Task& task);
  template <typename Task>
  void for_each_group(Index columns, const Task& task);
  void load(const float* hidden, Index row, View rows) const;
  void multiply(View in, std::initializer_list<Term> outputs, Write write);
  void multiply_back(std::initializer_list<Term> gradients, View out);
  void norm_back(View in, const std::vector<float>& norm, Index row) const;
  void prepare_heads(Index row, Index thread) const;
  void prepare_head(float* head, const std::vector<float>& norm, Index row, Index thread) const;
  void head_back(const float* head, const std::vector<float>& norm, Index row, Index thread,
                 float* gradient) const;
  HeadAttention head_attention(Index head, Place place, Index thread) const;
  float* scratch(Index thread) const;

  const Span& span_;
  const Shape& shape_;
  const Variant& variant_;
  Pool& pool_;
  const std::vector<Place> places_;  // one for each row
  const Index rows_;
  Mapping<float> memory_, scratch_;
  EncodedInputs inputs_;
  Cache cache_;  // of the one sequence that is being attended
  Working work_;

  // Of the stage that is running.
  const Block* block_ = nullptr;
  Record record_{};
  Index first_ = 0, end_ = 0;
};

}  // namespace peerd
