// exp and log on vectors, each for the range that a logsumexp needs and to about one ulp.

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// ln 2 in two parts, the first so short that its product with any exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// A term this far below the largest, 2^-64 of it, counts as zero. Were it kept, it would soon be a
// subnormal number, and those slow a product down a hundredfold on some processors.
constexpr float kNegligible = -44.36f;

// A least-squares fit to exp within ln 2 / 2 of zero, highest power first: relative error below
// 1e-8.
constexpr int kExpTerms = 7;
constexpr float kExpSeries[kExpTerms] = {
    0.00137511503f, 0.00836898723f, 0.0416695443f, 0.166665179f, 0.499999885f, 1.f, 1.f};

// exp(x) = power * exp(rest), with the rest within ln 2 / 2 of zero.
struct Reduced {
  Vector power, rest;
};

// For x <= 0.
LINSTACK_INLINE Reduced reduced_by_powers_of_two(Vector x) {
  // Adding this leaves the biased exponent in the low bits.
  constexpr float kRound = 12582912.f + 127;
  const Integers vanishes = x < kNegligible;
  const Vector bounded = vanishes ? splat(0) : x;
  const Vector shifted = bounded * 1.44269504f + kRound, exponent = shifted - kRound;
  return {vanishes ? splat(0) : Vector(Integers(shifted) << 23),
          bounded - exponent * kLn2High - exponent * kLn2Low};
}

// In place, for x <= 0. NaN stays NaN. Each step waits for the one before, so several vectors
// take the steps together.
template <int Count>
LINSTACK_INLINE void exp_of_negative(Vector (&x)[Count]) {
  Vector power[Count], series[Count];
  LINSTACK_UNROLL
  for (int at = 0; at < Count; ++at) {
    const Reduced reduced = reduced_by_powers_of_two(x[at]);
    power[at] = reduced.power;
    x[at] = reduced.rest;
    series[at] = splat(kExpSeries[0]);
  }
  LINSTACK_UNROLL
  for (int term = 1; term < kExpTerms; ++term) {
    LINSTACK_UNROLL
    for (int at = 0; at < Count; ++at) series[at] = series[at] * x[at] + kExpSeries[term];
  }
  LINSTACK_UNROLL
  for (int at = 0; at < Count; ++at) x[at] = series[at] * power[at];
}

// For finite x >= 1. NaN stays NaN.
LINSTACK_INLINE Vector log_from_one(Vector x) {
  constexpr std::int32_t kSqrtHalf = 0x3f3504f3;
  const Integers bits = (Integers(x) & 0x7fffffff) - kSqrtHalf;
  const Vector exponent = __builtin_convertvector(bits >> 23, Vector);
  const Vector mantissa = Vector((bits & 0x7fffff) + kSqrtHalf);     // from sqrt(1/2) to sqrt(2)
  const Vector s = (mantissa - 1.f) / (mantissa + 1.f), s2 = s * s;  // log(mantissa) = 2 atanh(s)
  const Vector tail = s2 * (2.f / 3 + s2 * (2.f / 5 + s2 * (2.f / 7 + s2 * (2.f / 9))));
  return (s * tail + exponent * kLn2Low + 2.f * s) + exponent * kLn2High + x * 0.f;
}
