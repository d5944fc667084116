// Sums of the products of small weights, for a variant whose dot product adds them in 32 bits anyway.

// What the products with one byte of a lane may add up to, before `scale_small`.
constexpr Index kSmallDotLimit = 1 << 24;
inline Bits dot_small(Bits sums, Bits weights, Bits inputs) { return dot_seven_bits(sums, weights, inputs); }
inline Bits byte_of(Bits quad, Index byte) { return quad >> 8 * byte & 0xff; }
// Factors for `scale_small`, which gives the whole sums times one: a byte less `zero`, or just 1.
inline Bits small_factor(Bits quad, Index byte, int zero) { return byte_of(quad, byte) - zero; }
constexpr std::uint32_t kSmallOne = 1;
inline Bits scale_small(Bits sums, Bits factor) { return sums * factor; }
