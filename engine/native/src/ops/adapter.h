// LoRA: to a linear layer's result it adds up * (down * input), in float32 whatever the layer's format.
#pragma once

#include <unordered_map>
#include <vector>

#include "base/pool.h"
#include "ops/weights.h"
#include "simd/variant.h"

namespace peerd {

// Of the layers of a stack, added up.
constexpr Index kMostRanks = 4 * 1024;

// An adapter's matrices for one stack. The layers' `down` matrices are joined, to fill a panel.
struct Factors {
  SharedMatrix down;              // null if none of them is adapted
  std::vector<SharedMatrix> ups;  // one for each layer, or null
};

struct Adapter {
  struct Up {
    SharedMatrix matrix;
    Index first_rank;  // in its stack
  };

  // Checks every size.
  void add(const Stack& stack, const Factors& factors);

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
  void reduce(const Linear& first, Grid in);
  void add(const Linear& linear, Index panel, Grid out) const;

 private:
  // Neighbouring tokens with the same adapter.
  struct Run {
    const Adapter* adapter;
    Index first, count;
  };

  void multiply(const Matrix& matrix, Index panel, Grid in, const Run& run, Grid out, Write write) const;

  const Variant& variant_;
  Pool& pool_;
  std::vector<Run> runs_;
  Mapping<float> memory_;
  const Grid reduced_;
};

}  // namespace peerd
