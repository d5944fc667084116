// LoRA: to a linear layer's result it adds up * (down * input), in float32 whatever the layer's format.
#pragma once

#include <unordered_map>
#include <vector>

#include "pool.h"
#include "variant.h"
#include "weights.h"

namespace peerd {

// Of the layers that read one input, added up.
constexpr Index kMostRanks = 3 * 1024;

// The layers of a block that read one input. Their `down` matrices are stacked, to fill a panel.
struct Stack {
  SharedMatrix down;              // null if none of them is adapted
  std::vector<SharedMatrix> ups;  // one for each layer, or null
};

struct Adapter {
  struct Up {
    SharedMatrix matrix;
    Index first_rank;  // in its stack
  };

  // Four stacks for each block: of query, key and value; output; gate and up; down. Checks every size.
  Adapter(const Span& span, const std::vector<Stack>& stacks);

  std::unordered_map<const Linear*, SharedMatrix> downs;  // by the stack's first layer
  std::unordered_map<const Linear*, Up> ups;
};

// The adapters' share of a pass. It does nothing for tokens that have none.
class AdapterPass {
 public:
  AdapterPass(const Variant& variant, Pool& pool);

  void clear() { runs_.clear(); }
  // Tokens come in ascending order.
  void assign(Index token, const Adapter* adapter);
  // A phase of its own, before the products of the stack that `first` begins.
  void reduce(const Linear& first, View in);
  void add(const Linear& linear, Index panel, View out) const;

 private:
  // Neighbouring tokens with the same adapter.
  struct Run {
    const Adapter* adapter;
    Index first, count;
  };

  const Variant& variant_;
  Pool& pool_;
  std::vector<Run> runs_;
  Mapping<float> memory_;
  const View reduced_;
};

}  // namespace peerd
