// Loops over a strip: a few rows, each contiguous, that stay in L1 from one step to the next.

struct Strip {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
};

struct Area {
  Index rows, width;
  // A later loop will touch this strip. Fetching it meanwhile hides the wait for memory.
  Strip soon;

  // Calls body(at, part) along `Rows` rows from `first` on.
  template <int Rows, class Body>
  LINSTACK_INLINE void along(Index first, Body body) const {
    const float* next = soon[first];
    const Index stride = soon.stride;
    for_each_vector(width, [&](Index at, auto part) LINSTACK_ALWAYS {
      // Where a line holds several vectors, the rows take turns.
      constexpr int kTurns = std::min<int>(kLine / kLanes, Rows);
      const float* own = next + at / kLanes % kTurns * stride + at;
      LINSTACK_UNROLL
      for (int row = 0; row < Rows; row += kTurns) __builtin_prefetch(own + row * stride, 0, 2);
      body(at, part);
    });
  }
};

// Calls body(first row, count) for four rows at a time, and then for single ones. Four rows share
// the loads of a parameter and the stores of its gradient, and their sums do not wait for each
// other.
template <class Body>
LINSTACK_INLINE void for_each_quad(Index rows, Body body) {
  Index row = 0;
  for (; row + 4 <= rows; row += 4) body(row, std::integral_constant<int, 4>{});
  for (; row < rows; ++row) body(row, std::integral_constant<int, 1>{});
}

template <int Rows>
LINSTACK_INLINE Quad sum_each(const Vector (&sums)[Rows]) {
  if constexpr (Rows == 4) return sum_lanes_of_four(sums[0], sums[1], sums[2], sums[3]);
  return sum_lanes(sums[0]) - Quad{};
}

__attribute__((noinline)) void multiply_strips(Area area, Strip out, Strip a, Strip b) {
  for_each_quad(area.rows, [&](Index first, auto count) LINSTACK_ALWAYS {
    area.along<decltype(count)::value>(first, [&](Index at, auto part) LINSTACK_ALWAYS {
      LINSTACK_UNROLL
      for (int row = 0; row < decltype(count)::value; ++row)
        part.put(out[first + row] + at,
                 part.get(a[first + row] + at) * part.get(b[first + row] + at));
    });
  });
}

// y = x * scale + shift, and the sums of its parameters' gradients. Whatever is null is left out.
struct Affine {
  const float *scale, *shift;
  float *scale_sums, *shift_sums;

  template <class Part>
  LINSTACK_INLINE Vector scale_at(Index at, Part part) const {
    return scale ? part.get(scale + at) : splat(1);
  }
  template <class Part>
  LINSTACK_INLINE Vector shift_at(Index at, Part part) const {
    return shift ? part.get(shift + at) : splat(-0.f);  // Adding 0 would turn -0 into 0.
  }
  LINSTACK_INLINE void add(Index at, Vector for_scale, Vector for_shift) const {
    if (scale_sums) store(scale_sums + at, load(scale_sums + at) + for_scale);
    if (shift_sums) store(shift_sums + at, load(shift_sums + at) + for_shift);
  }
};

struct Moments {
  float mean, inverse_deviation;
};

// The variance is taken around the mean, so a large offset costs no accuracy.
__attribute__((noinline)) void find_moments(Area area, Moments* moments, Strip x, float eps) {
  const float width = static_cast<float>(area.width);
  for_each_quad(area.rows, [&](Index first, auto count) LINSTACK_ALWAYS {
    constexpr int kRows = decltype(count)::value;
    Vector sums[kRows] = {}, squares[kRows] = {};
    for_each_vector(area.width, [&](Index at, auto part) LINSTACK_ALWAYS {
      LINSTACK_UNROLL
      for (int row = 0; row < kRows; ++row) sums[row] += part.get(x[first + row] + at);
    });
    const Quad means = sum_each(sums) / width;
    area.along<kRows>(first, [&](Index at, auto part) LINSTACK_ALWAYS {
      LINSTACK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vector centred = part.only(part.get(x[first + row] + at) - means[row]);
        squares[row] += centred * centred;
      }
    });
    const Quad variances = sum_each(squares) / width + eps;
    LINSTACK_UNROLL
    for (int row = 0; row < kRows; ++row)
      moments[first + row] = {means[row], 1.f / __builtin_sqrtf(variances[row])};
  });
}

template <int Rows>
struct Normaliser {
  Vector means[Rows], factors[Rows];

  LINSTACK_INLINE explicit Normaliser(const Moments* moments) {
    LINSTACK_UNROLL
    for (int row = 0; row < Rows; ++row)
      means[row] = splat(moments[row].mean), factors[row] = splat(moments[row].inverse_deviation);
  }

  LINSTACK_INLINE Vector operator()(int row, Vector x) const {
    return (x - means[row]) * factors[row];
  }
};

__attribute__((noinline)) void norm_forward(Area area, Strip y, Strip x, const Moments* moments,
                                            Affine affine) {
  for_each_quad(area.rows, [&](Index first, auto count) LINSTACK_ALWAYS {
    constexpr int kRows = decltype(count)::value;
    const Normaliser<kRows> normed(moments + first);
    area.along<kRows>(first, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector scale = affine.scale_at(at, part), shift = affine.shift_at(at, part);
      LINSTACK_UNROLL
      for (int row = 0; row < kRows; ++row)
        part.put(y[first + row] + at, normed(row, part.get(x[first + row] + at)) * scale + shift);
    });
  });
}

// With g = dy * scale and n the normalised x, dx = (g - mean(g) - n * mean(g * n)) / deviation.
__attribute__((noinline)) void norm_backward(Area area, Strip dx, Strip dy, Strip x,
                                             const Moments* moments, Affine affine) {
  const float width = static_cast<float>(area.width);
  for_each_quad(area.rows, [&](Index first, auto count) LINSTACK_ALWAYS {
    constexpr int kRows = decltype(count)::value;
    const Normaliser<kRows> normed(moments + first);
    Vector sums[kRows] = {}, products[kRows] = {};
    Area{area.rows, area.width, dx}.along<kRows>(first, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector scale = affine.scale_at(at, part);
      Vector for_scale{}, for_shift{};
      LINSTACK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vector gradient = part.get(dy[first + row] + at);
        const Vector along = gradient * part.only(normed(row, part.get(x[first + row] + at)));
        for_shift += gradient, for_scale += along;
        sums[row] += gradient * scale, products[row] += along * scale;
      }
      affine.add(at, for_scale, for_shift);
    });
    const Quad means = sum_each(sums) / width, alignments = sum_each(products) / width;
    area.along<kRows>(first, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector scale = affine.scale_at(at, part);
      LINSTACK_UNROLL
      for (int row = 0; row < kRows; ++row) {
        const Vector centred = part.get(dy[first + row] + at) * scale - means[row];
        const Vector n = normed(row, part.get(x[first + row] + at));
        part.put(dx[first + row] + at, (centred - n * alignments[row]) * normed.factors[row]);
      }
    });
  });
}
