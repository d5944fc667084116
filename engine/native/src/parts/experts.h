// A mixture of experts: a router gives each token to a few of many gated MLPs, and weighs their outputs.
// One more MLP may be shared by all tokens, weighed by a sigmoid. Adapters change only that one.
#pragma once

#include "ops/routing.h"
#include "parts/part.h"

namespace peerd {

class Experts final : public Part {
 public:
  explicit Experts(Recipe& recipe);

  void forward(Pass& pass) const override;
  void record(Tape& tape, Arenas arenas) const override;
  void add_output(Tape& tape, Arenas arenas, Grid hidden) const override;
  void back(Tape& tape, Arenas arenas, Index stage) const override;
  Index back_stages() const override { return 1; }

 private:
  struct Mlp {
    Linear gate, up, down;
  };
  // For each token: what the router gives, and the shared expert's weight.
  struct Scores {
    Grid routed, shared;
  };
  struct Work;
  struct Scratch;
  struct Record;
  class Stage;

  bool shares() const { return shared_inner_ > 0; }
  // The shared expert follows the others, and has the last place among each token's choices.
  const Mlp& shared() const { return mlps_.back(); }
  Index places() const { return chooser_.chosen + shares(); }
  Scores scores_in(Arena& arena) const { return {arena.grid(chooser_.experts), arena.grid(shares())}; }
  Routing routing_in(Arena& arena, Index tokens) const {
    return {arena, tokens, places(), Index(mlps_.size())};
  }
  void soften(const Variant& variant, Scores scores, Index token) const;
  void choose(Scores scores, Index token, Choice* choices) const;
  void activate(const Variant& variant, Grid gate, Grid up, Index rows) const;

  void score(Pass& pass, const Work& work) const;
  void expand(Pass& pass, const Work& work) const;
  void contract(Pass& pass, const Work& work) const;
  void count_gradient_memory();

  const Chooser chooser_;
  const Index inner_, shared_inner_;
  const Clamping clamping_;  // without a limit, the activation is SiLU
  const Linear router_;
  Linear shared_router_{};
  std::vector<Mlp> mlps_;
};

}  // namespace peerd
