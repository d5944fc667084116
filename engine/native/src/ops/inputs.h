// The inputs of products, in each form that a span's matrices take. They are encoded once, for all panels.
#pragma once

#include "ops/weights.h"

namespace peerd {

class Encoder {
 public:
  // For up to kPassTokens tokens of up to `columns` columns. Only the `forms` in use take memory.
  Encoder(const Variant& variant, unsigned forms, Index columns);

  static Index gained_floats(Index columns) { return Grid::stride_for(columns); }  // for each token
  static Index subblocked_floats(Index columns) {
    return Grid::stride_for(subblock_floats(round_up(columns, kGroupColumns)));
  }
  static Index input_groups(Index columns) { return divide_up(columns, kGroupColumns) * kPassTokens; }

  // False if the matrices take floats as they are.
  bool needed() const { return forms_ != kPlain; }
  // Takes some of one token's columns, from where a group begins. It fills the rest of the last group in
  // `values` with zeros.
  void encode(Index token, float* values, Range columns) const;
  Operand operand(Grid plain) const { return {plain, gained_, subblocks_, grouped_.data()}; }
  // Leaves out the bias. `plain` holds the values that were encoded.
  void multiply(const Linear& linear, Index panel, Grid plain, Index tokens, Grid out, Write write) const;

 private:
  const Variant& variant_;
  const unsigned forms_;
  Mapping<InputGroup> grouped_;
  Mapping<float> gained_memory_, subblock_memory_;
  const Grid gained_, subblocks_;
};

// Rows of inputs in an arena, only in the form that the layers which read them take.
class Gathered {
 public:
  // Whether the same rows can serve both.
  static bool alike(const Linear& one, const Linear& other);

  Gathered(Arena& arena, Index rows, Index columns) : rows_(rows), memory_(arena.grid(rows, columns)) {}

  Operand operand() const { return {memory_, memory_, memory_, groups(), rows_}; }
  void copy(const Linear& reader, const Operand& from, Index token, Index row) const;
  // Takes one group of a row's columns. It fills the rest of the group in `values` with zeros.
  void encode(const Variant& variant, const Linear& reader, float* values, Index row, Range columns) const;

 private:
  InputGroup* groups() const { return reinterpret_cast<InputGroup*>(memory_.data); }

  Index rows_;
  Grid memory_;
};

struct Panel {
  const Linear& linear;
  Index index;

  // A product fetches only what follows in its own matrix. This comes a panel before a jump to another.
  void fetch_start() const;
};

// With the bias. Along the way it fetches `next`, or else the following panel.
void multiply(const Variant& variant, Panel panel, const Operand& in, Index rows, Grid out);
void multiply(const Variant& variant, Panel panel, Operand in, Index rows, Grid out, Panel next);

}  // namespace peerd
