// A block is two parts: a mixer, which lets a token see earlier ones, and a feed-forward. Each reads the
// hidden states through its norm, and adds its output to them. Its `join` is its caller's business.
#pragma once

#include "ops/pass.h"
#include "ops/tape.h"
#include "parts/recipe.h"

namespace peerd {

// What a part takes, beside its weights.
struct Cost {
  Index state_bytes = 0;        // of a sequence, for each position
  Index window = kLargestSize;  // how many of those positions a token reads
  Index recurrent_bytes = 0;    // of a sequence, whatever its length
  // Multiply-adds for a token, and more for each position that it looks at.
  Index operations = 0, operations_per_position = 0;
  Index pass_floats = 0;          // of a pass's arena
  Index scratch_floats = 0;       // for each thread
  Index pass_scratch_floats = 0;  // the same, but not for gradients
  Index rotation_floats = 0;      // the rest are for each token
  Index record_floats = 0, tape_floats = 0;
};

// A part's memory for gradients, with a row for each of the tape's.
struct Arenas {
  Arena record;  // what the way back needs of the way forward
  Arena tape;    // lasts only from stage to stage
};

class Part {
 public:
  Part(const Part&) = delete;
  virtual ~Part() = default;

  // From `pass.normed` to `pass.add_output`. It must not throw.
  virtual void forward(Pass& pass) const = 0;

  // The same in two halves, for gradients: from `tape.normed` to the record, and from that to the output.
  virtual void record(Tape& tape, Arenas arenas) const = 0;
  virtual void add_output(Tape& tape, Arenas arenas, Grid hidden) const = 0;
  // From the gradient in `tape.residual` to that in `tape.normed`. It uses up the record. Each stage is done
  // for all rows before the next begins, but the first may read `tape.residual` only in its own rows.
  virtual void back(Tape& tape, Arenas arenas, Index stage) const = 0;
  virtual Index back_stages() const = 0;

  const Norm norm;
  const Join join;
  std::vector<Stack> stacks;  // the layers that adapters change
  Stack unadapted;            // one of each kind of its other layers
  Stack opening;              // the layers whose panels are the tasks of its first product
  Cost cost;

 protected:
  explicit Part(Recipe& recipe) : norm(recipe.norm("norm", recipe.size("width"))), join(recipe.join()) {}
  Index width() const { return norm.size; }
};

using MakePart = std::unique_ptr<const Part>(Recipe& recipe);
MakePart make_delta_rule;
MakePart make_attention, make_gated_mlp;
MakePart make_experts;

inline std::unique_ptr<const Part> make_part(Recipe& recipe) {
  static const std::map<std::string, MakePart*> kinds = {
      {"attention", make_attention},
      {"delta_rule", make_delta_rule},
      {"gated_mlp", make_gated_mlp},
      {"experts", make_experts},
  };
  require(kinds.count(recipe.kind), "unknown kind of part");
  return kinds.at(recipe.kind)(recipe);
}

}  // namespace peerd
