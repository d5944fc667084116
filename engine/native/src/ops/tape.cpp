#include "ops/tape.h"

namespace peerd {
namespace {

std::vector<Range> sequence_of_each_row(const std::vector<Index>& lengths) {
  std::vector<Range> sequences;
  for (const Index length : lengths) {
    const Index first = sequences.size(), end = require_size(first + require_size(length));
    sequences.resize(end, {first, end});
  }
  require(!sequences.empty(), "there are no sequences");
  return sequences;
}

// A token's residual, normed input and rotation.
Index row_floats(const Needs& needs) {
  return 2 * Grid::stride_for(needs.width) + Grid::stride_for(needs.rotation_floats);
}

}  // namespace

Tape::Bytes Tape::bytes(const Needs& needs, Index threads) {
  constexpr Index kFloat = sizeof(float), kGroup = sizeof(InputGroup), kSequence = sizeof(Range);
  // Counted for each token, since a short batch touches only its own rows.
  const Index gained = needs.input_forms & kGained ? Encoder::gained_floats(needs.widest_input) : 0;
  const Index groups = needs.input_forms & kGrouped ? Encoder::input_groups(needs.widest_input) : 0;
  const Index subblocked =
      needs.input_forms & kSubblocked ? Encoder::subblocked_floats(needs.widest_input) : 0;
  return {(row_floats(needs) + gained + subblocked) * kFloat + needs.state_bytes + kSequence,
          threads * needs.scratch_floats * kFloat + groups * kGroup + needs.recurrent_bytes};
}

Tape::Tape(Processor processor, const Needs& needs, const std::vector<Index>& lengths)
    : Processor(processor),
      sequences_(sequence_of_each_row(lengths)),
      scratch_floats_(needs.scratch_floats),
      memory_(count() * row_floats(needs)),
      scratch_(pool.threads() * scratch_floats_),
      encoder_(variant, needs.input_forms, needs.widest_input),
      page_bytes_(needs.state_bytes * kPagePositions),
      cache_({}, 0, {{needs.state_bytes, kLargestSize, needs.recurrent_bytes}}, {}, nullptr) {
  Arena arena(memory_.data(), count());
  residual = arena.grid(needs.width);
  normed = arena.grid(needs.width);
  rotations_ = Rotations(arena.grid(needs.rotation_floats));
  cache_.reserve({0, *std::max_element(lengths.begin(), lengths.end())});
}

Pages Tape::state(Index row) const {
  const Pages pages = cache_.state(0);
  if (position(row) > 0 || !page_bytes_) return pages;
  // The last part to use it may have laid it out differently.
  for (Index page = 0; page < divide_up(sequence(row).end - row, kPagePositions); ++page) {
    std::fill_n(pages[page], page_bytes_, std::byte{});
  }
  return pages;
}

Grid Tape::rotations(const Rope& rope) {
  return rotations_.of(rope, pool, count(), [&](Index row) { return position(row); });
}

void Tape::multiply(Grid in, Terms outputs, Write write) {
  const Range columns{0, outputs.begin()->linear.columns};
  for (Index first = rows.first, tokens; first < rows.end; first += tokens) {
    tokens = next_pass(rows.end - first);
    if (encoder_.needed()) {
      pool.run(tokens, [&](Index token, Index) { encoder_.encode(token, in[first + token], columns); });
    }
    pool.run(count_panels(outputs), [&](Index index, Index) {
      const auto [term, panel] = find_panel(outputs, index);
      const Grid out = term.grid.from_row(first).from_column(panel * kPanelRows);
      encoder_.multiply(term.linear, panel, in.from_row(first), tokens, out, write);
      term.linear.add_bias(panel, out, tokens);
    });
  }
}

// A task takes a group of columns for all the rows, so that it unpacks its weights once. The groups that
// do not go round all threads are shared out by rows.
template <typename Task>
void Tape::for_each_group(Index columns, const Task& task) {
  const Index groups = divide_up(columns, kGroupColumns), tokens = rows.end - rows.first;
  const Index spare = groups % pool.threads(), whole = groups - spare;
  if (whole) pool.run(whole, [&](Index group, Index) { task(group, rows.first, tokens); });
  if (!spare) return;
  const Index shares = std::min(pool.threads() / spare, tokens);
  pool.run(spare * shares, [&](Index index, Index) {
    const Index share = index % shares, first = tokens * share / shares;
    task(whole + index / shares, rows.first + first, tokens * (share + 1) / shares - first);
  });
}

void Tape::multiply_back(Terms gradients, Grid out) {
  for_each_group(gradients.begin()->linear.columns, [&](Index group, Index first, Index tokens) {
    for (const Term& term : gradients) {
      variant.multiply_transposed(*term.linear.matrix, group, term.grid.from_row(first), tokens,
                                  out.from_row(first).from_column(group * kGroupColumns),
                                  &term == gradients.begin() ? Write::kReplace : Write::kAdd);
    }
  });
}

}  // namespace peerd
