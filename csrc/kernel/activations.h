// Activations on vectors, with their slopes. NaN stays NaN.

struct Curve {
  Vector value, slope;
};

LINSTACK_INLINE Vector magnitude(Vector x) { return Vector(Integers(x) & 0x7fffffff); }

// exp(x) = power * (1 + excess), for x <= 0. The two parts give exp(x) - 1 without cancellation.
struct Exponential {
  Vector power, excess;

  LINSTACK_INLINE Vector value() const { return power * excess + power; }
  LINSTACK_INLINE Vector less_one() const { return power * excess + (power - 1.f); }
};

LINSTACK_INLINE Exponential exponential(Vector x) {
  const Reduced reduced = reduced_by_powers_of_two(x);
  Vector series = splat(kExpSeries[0]);
  LINSTACK_UNROLL
  for (int term = 1; term < kExpTerms - 1; ++term)
    series = series * reduced.rest + kExpSeries[term];
  return {reduced.power, series * reduced.rest};
}

// The value is sigmoid(x).
LINSTACK_INLINE Curve sigmoid(Vector x) {
  const Vector small = exponential(-magnitude(x)).value(), upper = 1.f / (1.f + small);
  return {x < 0.f ? small * upper : upper, small * upper * upper};
}

// With t = 1 / (1 + a / 4), the normal distribution has exp(-a^2 / 2) * t * series(t) above a >= 0.
// This is a minimax fit, highest power first, with an absolute error below 5e-9.
constexpr int kTailTerms = 7;
constexpr float kTailSeries[kTailTerms] = {-0.0922920027f, 0.344747497f, -0.272835685f, 0.28686531f,
                                           0.0217307383f,  0.1130678f,   0.0987163385f};

template <Kind kKind>
LINSTACK_INLINE Curve activation(Vector x, [[maybe_unused]] float option) {
  const Vector one = splat(1);
  if constexpr (kKind == Kind::kLeakyRelu) {
    const Vector slope = x > 0.f ? one : splat(option);
    return {x * slope, slope};
  } else if constexpr (kKind == Kind::kElu) {
    const Exponential below = exponential(-magnitude(x));
    return {x > 0.f ? x : below.less_one() * option, x > 0.f ? one : below.value() * option};
  } else if constexpr (kKind == Kind::kGelu) {
    const Vector t = 1.f / (1.f + 0.25f * magnitude(x)), bell = exponential(-0.5f * x * x).value();
    Vector series = splat(kTailSeries[0]);
    LINSTACK_UNROLL
    for (int term = 1; term < kTailTerms; ++term) series = series * t + kTailSeries[term];
    const Vector tail = series * t * bell, share = x < 0.f ? tail : 1.f - tail;
    return {x * share, share + x * (bell * 0.398942280f)};
  } else if constexpr (kKind == Kind::kTanhGelu) {
    // (1 + tanh(u)) / 2 is sigmoid(2 u).
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;
    const Vector square = x * x;
    const Curve gate = sigmoid(x * (kLinear + kCubic * square));
    return {x * gate.value, gate.value + x * gate.slope * (kLinear + 3 * kCubic * square)};
  } else if constexpr (kKind == Kind::kSilu) {
    const Curve gate = sigmoid(x);
    return {x * gate.value, gate.value + x * gate.slope};
  } else if constexpr (kKind == Kind::kMish) {
    // With exp(x) = a / b and the larger of the two 1, tanh(softplus(x)) is n / (n + 2 b^2).
    const Vector small = exponential(-magnitude(x)).value();
    const Vector a = x < 0.f ? small : one, b = x < 0.f ? one : small;
    const Vector n = a * (a + 2.f * b), inverse = 1.f / (n + 2.f * b * b), gate = n * inverse;
    const Vector root = 2.f * b * inverse;
    return {x * gate, gate + x * (root * root * a * (a + b))};
  } else {
    static_assert(kKind == Kind::kTanh);
    const Exponential small = exponential(-2.f * magnitude(x));
    const Vector inverse = 1.f / (2.f + small.less_one());
    const Vector size = magnitude(small.less_one() * inverse);
    const Integers sign = Integers(x) ^ Integers(magnitude(x));
    return {Vector(Integers(size) | sign), 4.f * small.value() * inverse * inverse};
  }
}

template <Kind kKind, bool kWithSlopes>
__attribute__((noinline)) void activate(Area area, Strip y, Strip slopes, Strip x, float option) {
  for (Index row = 0; row < area.rows; ++row) {
    area.along<1>(row, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Curve curve = activation<kKind>(part.get(x[row] + at), option);
      part.put(y[row] + at, curve.value);
      if constexpr (kWithSlopes) store(slopes[row] + at, curve.slope);
    });
  }
}

// `ramps` has a row each of slopes, offsets, floors and ceilings.
__attribute__((noinline)) void ramp(Area area, Strip y, Strip x, const float* ramps) {
  for_each_vector(area.width, [&](Index at, auto part) LINSTACK_ALWAYS {
    const auto row_of = [&](int row)
                            LINSTACK_ALWAYS { return part.get(ramps + row * area.width + at); };
    const Vector slope = row_of(0), offset = row_of(1), floor = row_of(2), ceiling = row_of(3);
    for (Index row = 0; row < area.rows; ++row) {
      const Vector line = part.get(x[row] + at) * slope + offset;
      const Vector raised = line < floor ? floor : line;
      part.put(y[row] + at, raised > ceiling ? ceiling : raised);
    }
  });
}
