// Arithmetic on registers whose results do not depend on their width.

#define PEERD_UNROLL _Pragma("GCC unroll 16")

constexpr Index kRegisterLanes = sizeof(Floats) / sizeof(float);
// The registers that make up the kLanes logical lanes.
constexpr Index kPieces = kLanes / kRegisterLanes;
constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits

using Ints = std::int32_t __attribute__((vector_size(sizeof(Floats))));
using EachLane = std::make_index_sequence<kRegisterLanes>;

inline Floats load(const void* source) {
  Floats value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

inline void store(float* target, Floats value) { std::memcpy(target, &value, sizeof value); }

inline Floats broadcast(float value) { return value - Floats{}; }

inline Bits broadcast_quad(const std::int8_t* bytes) { return Bits{} + read<std::uint32_t>(bytes); }

// Both give `b` if it is NaN, so that a broken model's output shows it.
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }

// Exchanges the lanes that are kDistance apart.
template <Index kDistance, typename Register, std::size_t... kLane>
inline Register exchanged(Register value, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(value, value, (kLane ^ kDistance)...);
#else
  return __builtin_shuffle(value, Bits{(kLane ^ kDistance)...});
#endif
}

struct Sum {
  template <typename Register>
  static Register of(Register a, Register b) {
    return a + b;
  }
};

struct Larger {
  template <typename Register>
  static Register of(Register a, Register b) {
    return a > b ? a : b;
  }
};

// Combines a register's halves, then the halves of that, down to one lane.
template <typename Combination, Index kDistance = kRegisterLanes / 2, typename Register>
[[gnu::always_inline]] inline auto fold_lanes(Register value) {
  value = Combination::of(value, exchanged<kDistance>(value, EachLane()));
  if constexpr (kDistance > 1) {
    return fold_lanes<Combination, kDistance / 2>(value);
  } else {
    return value[0];
  }
}

// Adds the logical lanes in one fixed order.
inline float add_lanes(const Floats (&pieces)[kPieces]) {
  Floats sums[kPieces];
  std::memcpy(sums, pieces, sizeof sums);
  PEERD_UNROLL
  for (Index half = kPieces / 2; half > 0; half /= 2) {
    PEERD_UNROLL
    for (Index piece = 0; piece < half; ++piece) sums[piece] += sums[piece + half];
  }
  return fold_lanes<Sum>(sums[0]);
}

// e^x as 2^n * e^r, since libraries differ in the last bit. Exactly 0 below -87, and capped at e^88.
inline Floats exponential(Floats x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  constexpr float kSeries[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 1.0f / 2, 1.0f, 1.0f};

  const Floats clamped = smaller(broadcast(88.0f), larger(broadcast(-87.0f), x));
  const Floats rounded = fused(clamped, broadcast(kLog2E), broadcast(kRounder));
  const Floats n = rounded - kRounder;
  const Floats r = fused(n, broadcast(-kLn2Low), fused(n, broadcast(-kLn2High), clamped));
  Floats series = broadcast(1.0f / 5040);
  PEERD_UNROLL
  for (Index i = 0; i < 7; ++i) series = fused(series, r, broadcast(kSeries[i]));
  const Floats power = Floats((Bits(rounded) + 127) << 23);
  return x < broadcast(-87.0f) ? Floats{} : series * power;
}
