// exp and log on vectors, each for the range that a logsumexp needs and to about one ulp.

typedef std::int32_t Integers __attribute__((vector_size(sizeof(Vector))));

constexpr float kInfinity = std::numeric_limits<float>::infinity();
// ln 2 in two parts, the first so short that its product with any exponent is exact.
constexpr float kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
// A term this far below the largest, 2^-64 of it, counts as zero. Were it kept, it would soon be a
// subnormal number, and those slow a product down a hundredfold on some processors.
constexpr float kNegligible = -44.36f;

// For x <= 0. NaN stays NaN.
LINSTACK_INLINE Vector exp_of_negative(Vector x) {
  constexpr float kRound =
      12582912.f + 127;  // adding it leaves the biased exponent in the low bits
  const Integers vanishes = x < kNegligible;
  x = vanishes ? splat(0) : x;
  const Vector shifted = x * 1.44269504f + kRound, exponent = shifted - kRound;
  const Vector r = x - exponent * kLn2High - exponent * kLn2Low;
  Vector series = r * (1.f / 5040) + 1.f / 720;
  series = series * r + 1.f / 120;
  series = series * r + 1.f / 24;
  series = series * r + 1.f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.f;
  series = series * r + 1.f;
  return series * (vanishes ? splat(0) : Vector(Integers(shifted) << 23));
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
