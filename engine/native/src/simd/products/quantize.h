// Rotates and quantises groups of inputs and of weights.

constexpr Index kGroupRegisters = kGroupColumns / kRegisterLanes;
using Group = Floats[kGroupRegisters];

// Replaces each pair of lanes kDistance apart by their sum and their difference.
template <Index kDistance, std::size_t... kLane>
inline Floats butterfly(Floats value, std::index_sequence<kLane...> lanes) {
  const Floats partner = exchanged<kDistance>(value, lanes);
  return partner + Floats(Bits(value) ^ Bits{(kLane & kDistance ? 0x80000000 : 0)...});
}

// Hadamard's matrix, in stages of ascending distance whether or not they cross registers.
template <Index kDistance = 1>
[[gnu::always_inline]] inline void hadamard(Group& group) {
  constexpr Index kApart = kDistance / kRegisterLanes;
  PEERD_UNROLL
  for (Index i = 0; i < kGroupRegisters; ++i) {
    if constexpr (kApart == 0) {
      group[i] = butterfly<kDistance>(group[i], EachLane());
    } else if (!(i & kApart)) {
      const Floats first = group[i], second = group[i + kApart];
      group[i] = first + second;
      group[i + kApart] = first - second;
    }
  }
  if constexpr (2 * kDistance < kGroupColumns) hadamard<2 * kDistance>(group);
}

[[gnu::always_inline]] inline void load_rotated(const float* in, Group& group) {
  PEERD_UNROLL
  for (Index i = 0; i < kGroupRegisters; ++i) {
    group[i] = load(in + i * kRegisterLanes) * load(kRotationFactors.data() + i * kRegisterLanes);
  }
  hadamard(group);
}

inline void rotate_back(float* values) {
  Group group;
  std::memcpy(group, values, sizeof group);
  hadamard(group);
  for (Index i = 0; i < kGroupRegisters; ++i) {
    store(values + i * kRegisterLanes, group[i] * load(kRotationFactors.data() + i * kRegisterLanes));
  }
}

// The member of the largest magnitude, or NaN if there is one. It is never too small to divide by.
template <Index kRegisters>
[[gnu::always_inline]] inline float peak_of(const Floats (&group)[kRegisters]) {
  constexpr std::uint32_t kSmallest = 27 << 24;  // 2^-100, with its sign moved to the end like the others
  Bits peaks = Bits{} + kSmallest;
  PEERD_UNROLL
  for (Index i = 0; i < kRegisters; ++i) {
    const Bits bits = Bits(group[i]) << 1 | Bits(group[i]) >> 31;
    peaks = peaks > bits ? peaks : bits;
  }
  const std::uint32_t peak = fold_lanes<Larger>(peaks);
  return float_of(peak >> 1 | peak << 31);
}

// Right for magnitudes below 2^22.
inline Bits nearest_integers(Floats value) { return Bits(value + kRounder) - bits_of(kRounder); }

inline void store_low_bytes(void* target, Bits values) {
  const auto bytes = low_bytes(values);
  std::memcpy(target, &bytes, kRegisterLanes);
}

[[gnu::always_inline]] inline void round_inputs(const Group& group, InputGroup& out) {
  const float peak = std::fabs(peak_of(group)), inverse = 127 / peak;
  Bits sums{};
  PEERD_UNROLL
  for (Index i = 0; i < kGroupRegisters; ++i) {
    const Bits values = nearest_integers(group[i] * inverse);
    store_low_bytes(out.values + i * kRegisterLanes, values);
    sums += values;
  }
  out.scale = peak * (1.0f / 127);
  out.correction = fold_lanes<Sum>(sums) * -kInt4Bias;
}

inline void quantize_inputs(const float* in, Index groups, InputGroup* out) {
  for (; groups > 0; --groups, in += kGroupColumns, out += kPassTokens) {
    Group group;
    load_rotated(in, group);
    round_inputs(group, *out);
  }
}

inline void quantize_int8(const float* in, WeightGroup& out) {
  Group group;
  load_rotated(in, group);
  // Rounded up, so that no value overflows. NaN stays NaN.
  out.scale = std::min((bits_of(std::fabs(peak_of(group) / 127)) + 0xffff) >> 16, 0x7fffu);
  const float inverse = 1 / widen_bfloat16(out.scale);
  for (Index i = 0; i < kGroupRegisters; ++i) {
    store_low_bytes(out.codes + i * kRegisterLanes, nearest_integers(group[i] * inverse) + kInt8Bias);
  }
}

// The code of the level that is nearest to each value: a binary search among the midpoints.
inline Bits nearest_codes(Floats value) {
  static constexpr std::array<std::uint8_t, 16> kTwiceMidpoints = [] {
    std::array<std::uint8_t, 16> sums{};
    for (Index code = 1; code < 16; ++code) sums[code] = kInt4Levels[code - 1] + kInt4Levels[code];
    return sums;
  }();
  const Ints twice = Ints(nearest_integers(value + value + (2 * kInt4Bias - 0.5f)));  // rounded down
  Bits codes{};
  PEERD_UNROLL
  for (std::uint32_t bit = 8; bit > 0; bit /= 2) {
    const Ints midpoints = Ints(look_up(kTwiceMidpoints.data(), codes | bit) & 0xff);
    codes = twice >= midpoints ? codes | bit : codes;
  }
  return codes;
}

// Tries a few scales, each refitted by least squares to the codes that it gives, and keeps the best.
inline void quantize_int4(const float* in, WeightGroup& out) {
  constexpr float kPeakLevels[] = {-70, -66, -62, -58};
  Group group;
  load_rotated(in, group);
  const float peak = peak_of(group), shrink = 1 / peak;
  for (Floats& values : group) values *= shrink;

  float best_gain = 0, best_scale = NAN;
  for (const float peak_level : kPeakLevels) {
    Floats products[kPieces] = {}, squares[kPieces] = {};
    PEERD_UNROLL
    for (Index i = 0; i < kGroupRegisters; ++i) {
      const Bits biased = look_up(kInt4Levels, nearest_codes(group[i] * peak_level)) & 0xff;
      const Floats levels = __builtin_convertvector(Ints(biased) - kInt4Bias, Floats);
      products[i % kPieces] += levels * group[i];
      squares[i % kPieces] += levels * levels;
    }
    const float product = add_lanes(products), scale = product / add_lanes(squares), gain = product * scale;
    best_scale = gain > best_gain ? scale : best_scale;
    best_gain = gain > best_gain ? gain : best_gain;
  }
  // A group of zeros fits no scale, and one that is not finite must stay so.
  const float scale = (best_gain > 0 ? best_scale : 0.0f) * peak;
  out.scale = scale == scale ? (bits_of(scale) + 0x8000) >> 16 : 0x7fff;
  const float inverse = best_gain > 0 ? peak / widen_bfloat16(out.scale) : 0.0f;
  for (Index i = 0; i < kGroupRegisters; ++i) {
    store_low_bytes(out.codes + i * kRegisterLanes, nearest_codes(group[i] * inverse));
  }
}
