// The inputs of products, in the form that a span's matrices take. They are encoded once, for all panels.
#pragma once

#include "variant.h"
#include "weights.h"

namespace peerd {

class EncodedInputs {
 public:
  // For up to kPassTokens tokens. Only the form in use takes memory.
  EncodedInputs(const Span& span, const Variant& variant, Index columns);

  static Index quantized_bytes(Index columns) {
    return groups_in(columns) * kPassTokens * sizeof(InputGroup);
  }
  static Index gained_floats(Index columns) { return groups_in(columns) * kGroupColumns + kLanes; }

  // False if the matrices take floats as they are.
  bool needed() const { return quantized_ || compact_; }
  // Takes one token's columns from `first`, where a group begins, up to `end`. It fills the rest of the last
  // group in `values` with zeros.
  void encode(Index token, float* values, Index first, Index end) const;
  // `plain` holds the values that were encoded.
  void multiply(const Matrix& matrix, Index panel, View plain, Index rows, View out, Write write) const;

 private:
  static Index groups_in(Index columns) { return divide_up(columns, kGroupColumns); }

  const Variant& variant_;
  const bool quantized_, compact_;
  Mapping<InputGroup> groups_;  // as [group][token]
  Mapping<float> gained_memory_;
  View gained_;  // times kCodeGain
};

}  // namespace peerd
