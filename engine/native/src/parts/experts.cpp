// The way forward has three phases of products, however many experts are chosen. Each reads an expert's
// weights once for all its tokens.
#include "parts/experts.h"

namespace peerd {
namespace {

// The router often has one panel, so threads share a prompt by runs of tokens.
constexpr Index kRunTokens = 24;
// Of the last phase. With fewer, threads wait for each other; with more, they read the same inputs again.
constexpr Index kStretchesPerThread = 2;

Range columns_of(const Linear& linear, Index panel) {
  static_assert(kPanelRows == kGroupColumns, "a panel of results is a group of the next inputs");
  return {panel * kPanelRows, std::min((panel + 1) * kPanelRows, linear.rows)};
}

}  // namespace

struct Experts::Work {
  Work(const Experts& part, Arena& arena, Index tokens)
      : scores(part.scores_in(arena)),
        routing(part.routing_in(arena, tokens)),
        inner(arena, tokens * part.chooser_.chosen, part.inner_) {}

  // Without the shared expert.
  Array<const Routing::Group> routed(const Experts& part) const {
    return {routing.groups().data, routing.groups().size - part.shares()};
  }

  Scores scores;
  Routing routing;
  Gathered inner;  // a row for each member of those groups
};

// One thread's.
struct Experts::Scratch {
  Scratch(const Experts& part, Arena& arena)
      : holder(arena.array<Index>(1)),
        gate{arena.array<float>(kPassTokens * kPanelRows), kPanelRows},
        up{arena.array<float>(kPassTokens * kPanelRows), kPanelRows},
        inputs(arena, kPassTokens, part.width()),
        up_inputs(arena, kPassTokens, part.width()) {}
  static Scratch of(const Experts& part, const Pass& pass, Index thread) {
    Arena arena(pass.scratch(thread), 0);
    return {part, arena};
  }

  Index* holder;  // the expert whose tokens are in `inputs`
  Grid gate, up;
  Gathered inputs, up_inputs;  // the second only if the two layers take different forms
};

Experts::Experts(Recipe& recipe)
    : Part(recipe),
      chooser_{recipe.size("experts"), recipe.size("chosen"), recipe.flag("normalized")},
      inner_(recipe.size("inner")),
      shared_inner_(recipe.flag("shared_inner") ? recipe.size("shared_inner") : 0),
      clamping_{recipe.number("limit"), recipe.number("sharpness")},
      router_(recipe.linear("router", chooser_.experts, width(), recipe.flag("bias"), Recipe::kExact)) {
  require(chooser_.chosen <= chooser_.experts, "more experts are chosen than there are");
  require_size(chooser_.chosen * inner_);
  const auto add_mlp = [&](const std::string& prefix, const std::string& suffix, Index inner) {
    const auto layer = [&](const char* role, Index rows, Index columns) {
      return recipe.linear(prefix + role + suffix, rows, columns, recipe.flag("bias"));
    };
    mlps_.push_back(
        {layer("gate", inner, width()), layer("up", inner, width()), layer("down", width(), inner)});
  };
  for (Index expert = 0; expert < chooser_.experts; ++expert) {
    add_mlp("", "#" + std::to_string(expert), inner_);
    const Mlp& mlp = mlps_.back();
    for (const auto layer : {&Mlp::gate, &Mlp::up, &Mlp::down}) {
      require(recipe.hollow || Gathered::alike(mlp.*layer, mlps_[0].*layer),
              "the experts differ in their dtypes");
    }
  }
  if (shares()) {
    shared_router_ = recipe.linear("shared_router", 1, width(), false, Recipe::kExact);
    add_mlp("shared_", "", shared_inner_);
    stacks = {{&shared_router_, &shared().gate, &shared().up}, {&shared().down}};
  }
  unadapted = {&router_, &mlps_[0].gate, &mlps_[0].up, &mlps_[0].down};
  opening = shares() ? Stack{&router_, &shared_router_, &shared().gate} : Stack{&router_};
  cost.operations = width() * (chooser_.experts + 3 * (chooser_.chosen * inner_ + shared_inner_));
  cost.pass_floats = Arena::floats_for(kPassTokens, [&](Arena& arena) { Work(*this, arena, kPassTokens); });
  cost.pass_scratch_floats = Arena::floats_for(0, [&](Arena& arena) { Scratch(*this, arena); });
  count_gradient_memory();
}

void Experts::soften(const Variant& variant, Scores scores, Index token) const {
  chooser_.soften(variant, scores.routed[token]);
  if (!shares()) return;
  float* score = scores.shared[token];
  *score = -*score;
  variant.experts.exponentials(score, 1);
  *score = 1.0f / (1.0f + *score);
}

void Experts::choose(Scores scores, Index token, Choice* choices) const {
  chooser_.choose(scores.routed[token], choices);
  if (shares()) choices[chooser_.chosen] = {chooser_.experts, *scores.shared[token]};
}

void Experts::activate(const Variant& variant, Grid gate, Grid up, Index rows) const {
  if (clamping_.limit) return variant.experts.activate_clamped(gate, up, rows, clamping_);
  variant.activate(gate, up, rows);
}

void Experts::forward(Pass& pass) const {
  Arena arena = pass.arena();
  Work work(*this, arena, pass.count());
  score(pass, work);
  pass.pool.run({0, pass.count()}, 8, [&](Index token, Index) {
    soften(pass.variant, work.scores, token);
    choose(work.scores, token, work.routing.choices(token));
  });
  work.routing.group();
  expand(pass, work);
  contract(pass, work);
}

// The routers, and the shared expert's first layers, which need not wait for them.
void Experts::score(Pass& pass, const Work& work) const {
  const Index runs = divide_up(pass.count(), kRunTokens), router_tasks = router_.panels() * runs;
  if (shares()) pass.prepare(stacks[0], pass.normed, nullptr);
  pass.pool.run(router_tasks + (shares() ? 1 + shared().gate.panels() : 0), [&](Index task, Index thread) {
    if (task < router_tasks) {
      const Index panel = task / runs, first = task % runs * kRunTokens;
      multiply(pass.variant, {router_, panel}, pass.normed.operand().from_row(first),
               std::min(kRunTokens, pass.count() - first),
               work.scores.routed.from_row(first).from_column(panel * kPanelRows));
    } else if (task == router_tasks) {
      pass.apply(shared_router_, 0, pass.normed, work.scores.shared, Write::kReplace);
    } else {
      const Index panel = task - router_tasks - 1;
      const Range columns = columns_of(shared().gate, panel);
      const Grid gate = pass.inner.from_column(columns.first), up = Scratch::of(*this, pass, thread).up;
      pass.apply(shared().gate, panel, pass.normed, gate, Write::kReplace);
      pass.apply(shared().up, panel, pass.normed, up, Write::kReplace);
      activate(pass.variant, gate, up, pass.count());
      for (Index token = 0; token < pass.count(); ++token) pass.inner.encode(token, columns);
    }
  });
}

// The chosen experts' first layers. A thread gathers an expert's tokens when it first meets that expert.
void Experts::expand(Pass& pass, const Work& work) const {
  const Array<const Routing::Group> groups = work.routed(*this);
  const Index panels = mlps_[0].gate.panels(), tasks = groups.size * panels;
  const auto mlp_of = [&](Index task) -> const Mlp& { return mlps_[groups.data[task / panels].expert]; };
  for (Index thread = 0; pass.count() > 1 && thread < pass.pool.threads(); ++thread) {
    *Scratch::of(*this, pass, thread).holder = -1;
  }
  const bool alike = Gathered::alike(mlps_[0].gate, mlps_[0].up);
  pass.expect(mlp_of(0).down);
  pass.pool.run(tasks, [&](Index task, Index thread) {
    const Routing::Group& group = groups.data[task / panels];
    const Mlp& mlp = mlp_of(task);
    const Scratch scratch = Scratch::of(*this, pass, thread);
    Operand in = pass.normed.operand(), up_in = in;
    if (group.count < pass.count()) {
      if (std::exchange(*scratch.holder, group.expert) != group.expert) {
        for (Index row = 0; row < group.count; ++row) {
          const Index token = work.routing.members(group)[row].token;
          scratch.inputs.copy(mlp.gate, in, token, row);
          if (!alike) scratch.up_inputs.copy(mlp.up, in, token, row);
        }
      }
      in = scratch.inputs.operand();
      up_in = alike ? in : scratch.up_inputs.operand();
    }
    const Index panel = task % panels, next = std::min(task + 1, tasks - 1);
    if (panel == 0) Panel{mlp.up, 0}.fetch_start();
    if (next % panels == 0) Panel{mlp_of(next).gate, 0}.fetch_start();
    multiply(pass.variant, {mlp.gate, panel}, in, group.count, scratch.gate, {mlp.up, panel});
    multiply(pass.variant, {mlp.up, panel}, up_in, group.count, scratch.up,
             {mlp_of(next).gate, next % panels});
    activate(pass.variant, scratch.gate, scratch.up, group.count);
    for (Index row = 0; row < group.count; ++row) {
      work.inner.encode(pass.variant, mlp.down, scratch.gate[row], group.first + row,
                        columns_of(mlp.gate, panel));
    }
  });
}

// The last layers. A task takes a stretch of columns through all the experts, so it adds them in order.
void Experts::contract(Pass& pass, const Work& work) const {
  const Array<const Routing::Group> groups = work.routing.groups();
  const Index panels = mlps_[0].down.panels();
  const Index stretches = std::min(panels, kStretchesPerThread * pass.pool.threads());
  if (shares()) pass.prepare(stacks[1], pass.inner, nullptr);
  pass.expect_next();
  pass.pool.run(stretches, [&](Index stretch, Index thread) {
    const Index first = panels * stretch / stretches, end = panels * (stretch + 1) / stretches;
    const Grid out = Scratch::of(*this, pass, thread).gate;
    for (const Routing::Group& group : groups) {
      const Linear& down = mlps_[group.expert].down;
      const Linear& later = mlps_[std::min(&group + 1, groups.end() - 1)->expert].down;
      for (Index panel = first; panel < end; ++panel) {
        if (panel + 1 == end) Panel{later, first}.fetch_start();
        if (group.expert == chooser_.experts) {
          pass.apply(down, panel, pass.inner, out, Write::kReplace);
        } else {
          multiply(pass.variant, {down, panel}, work.inner.operand().from_row(group.first), group.count, out,
                   panel + 1 < end ? Panel{down, panel + 1} : Panel{later, first});
        }
        for (Index row = 0; row < group.count; ++row) {
          const Routing::Member& member = work.routing.members(group)[row];
          pass.variant.experts.add_weighted(out[row], member.weight, kPanelRows,
                                            pass.residual()[member.token] + panel * kPanelRows);
        }
      }
    }
  });
}

std::unique_ptr<const Part> make_experts(Recipe& recipe) { return std::make_unique<Experts>(recipe); }

}  // namespace peerd
