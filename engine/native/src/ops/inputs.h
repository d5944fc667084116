// The inputs of products, in each form that a span's matrices take. They are encoded once, for all panels.
#pragma once

#include "ops/weights.h"

namespace peerd {

class Encoder {
 public:
  // For up to kPassTokens tokens of up to `columns` columns. Only the `forms` in use take memory.
  Encoder(const Variant& variant, unsigned forms, Index columns);

  static Index gained_floats(Index columns) { return Grid::stride_for(columns); }  // for each token
  static Index input_groups(Index columns) { return divide_up(columns, kGroupColumns) * kPassTokens; }

  // False if the matrices take floats as they are.
  bool needed() const { return forms_ != kPlain; }
  // Takes some of one token's columns, from where a group begins. It fills the rest of the last group in
  // `values` with zeros.
  void encode(Index token, float* values, Range columns) const;
  // Leaves out the bias. `plain` holds the values that were encoded.
  void multiply(const Linear& linear, Index panel, Grid plain, Index tokens, Grid out, Write write) const;

 private:
  const Variant& variant_;
  const unsigned forms_;
  Mapping<InputGroup> grouped_;
  Mapping<float> gained_memory_;
  const Grid gained_;
};

}  // namespace peerd
