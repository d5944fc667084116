// What a pass or a tape is made from.
#pragma once

#include "base/pool.h"
#include "simd/variant.h"

namespace peerd {

// The most that any of a span's parts needs. See `Cost` in parts/part.h.
struct Needs {
  Index width, widest_input;
  unsigned input_forms;
  Index state_bytes, recurrent_bytes, pass_floats, scratch_floats, rotation_floats;
  Index pass_scratch_floats;
};

// Both belong to the model.
struct Processor {
  const Variant& variant;
  Pool& pool;
};

}  // namespace peerd
