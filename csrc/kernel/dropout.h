// The counter-based generator of a seeded dropout. `kept_by_seed` in src/linstack/_op/masks.py
// defines it. A bit depends only on the key, the row and the column, so any thread can draw any
// part of a mask, and the backward pass can draw it again.

typedef std::uint32_t Bits __attribute__((vector_size(sizeof(Vector))));

constexpr std::uint32_t kColumnStep = kGoldenStep >> 32;

template <std::uint32_t... Lane>
LINSTACK_INLINE Bits lane_offsets(std::integer_sequence<std::uint32_t, Lane...>) {
  return Bits{Lane * kColumnStep...};
}

// Draws one row's mask, vector after vector.
class RowDraws {
 public:
  LINSTACK_INLINE RowDraws(std::uint64_t key, Index row) {
    const std::uint64_t row_key = mixed(key + static_cast<std::uint64_t>(row) * kGoldenStep);
    counter_ = lane_offsets(std::make_integer_sequence<std::uint32_t, kLanes>{}) +
               static_cast<std::uint32_t>(row_key);
    salt_ = Bits{} + static_cast<std::uint32_t>(row_key >> 32);
  }

  // Uniform on the integers below 2^31, which every instruction set can compare.
  LINSTACK_INLINE Integers next() {
    Bits bits = (counter_ ^ counter_ >> 16) * 0x21f0aaadu;
    bits = (bits ^ bits >> 15 ^ salt_) * 0x735a2d97u;
    counter_ += kLanes * kColumnStep;
    return Integers(bits >> 1);
  }

 private:
  Bits counter_, salt_;
};

// As in torch, a dropped value is multiplied by zero, which keeps a NaN.
inline float survivors_factor(const Step& step) {
  return 1.f / static_cast<float>(1 - step.number);
}

// The rows have the numbers `number`, `number + step.row_spacing` and so on.
template <bool kWithFactors>
__attribute__((noinline)) void drop_by_seed(Area area, Strip y, Strip factors, Strip x,
                                            const Step& step, Index number) {
  const auto threshold = static_cast<std::int32_t>(step.number * 0x1p31);
  const Vector factor = splat(survivors_factor(step));
  const std::uint64_t key = step.key;
  for (Index row = 0; row < area.rows; ++row) {
    RowDraws draws(key, number + row * step.row_spacing);
    area.along<1>(row, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector kept = draws.next() >= threshold ? factor : Vector{};
      part.put(y[row] + at, part.get(x[row] + at) * kept);
      if constexpr (kWithFactors) store(factors[row] + at, kept);
    });
  }
}

inline void factors_from_mask(Area area, Strip factors, const Step& step, Index first_row,
                              Index group) {
  const auto [row_stride, group_stride, stride] = step.mask_strides;
  const float factor = survivors_factor(step);
  for (Index row = 0; row < area.rows; ++row) {
    const std::uint8_t* mask = step.mask + (first_row + row) * row_stride + group * group_stride;
    float* target = factors[row];
    for (Index column = 0; column < area.width; ++column)
      target[column] = mask[column * stride] * factor;
  }
}
