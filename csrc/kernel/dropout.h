// Dropout, by a seed or by a mask.
//
// `kept_by_seed` in src/linstack/_op/masks.py defines the counter-based generator of the first. A
// bit depends only on the key, the row and the column, so any thread can draw any part of a mask,
// and the backward pass can draw it again.

constexpr std::uint32_t kColumnStep = kGoldenStep >> 32;

template <std::uint32_t... Lane>
LINSTACK_INLINE Words lane_offsets(std::integer_sequence<std::uint32_t, Lane...>) {
  return Words{Lane * kColumnStep...};
}

// Draws one row's mask, vector after vector.
class RowDraws {
 public:
  LINSTACK_INLINE RowDraws(std::uint64_t key, Index row) {
    const std::uint64_t row_key = mixed(key + static_cast<std::uint64_t>(row) * kGoldenStep);
    counter_ = lane_offsets(std::make_integer_sequence<std::uint32_t, kLanes>{}) +
               static_cast<std::uint32_t>(row_key);
    salt_ = Words{} + static_cast<std::uint32_t>(row_key >> 32);
  }

  // Uniform on the integers below 2^31, which every instruction set can compare.
  LINSTACK_INLINE Integers next() {
    Words bits = (counter_ ^ counter_ >> 16) * 0x21f0aaadu;
    bits = (bits ^ bits >> 15 ^ salt_) * 0x735a2d97u;
    counter_ += kLanes * kColumnStep;
    return Integers(bits >> 1);
  }

 private:
  Words counter_, salt_;
};

// The rows have the numbers `number`, `number + step.row_spacing` and so on.
template <bool kWithFactors>
__attribute__((noinline)) void drop_by_seed(Area area, Strip y, Strip factors, Strip x,
                                            const Step& step, Index number) {
  const auto threshold = static_cast<std::int32_t>(step.number * 0x1p31);
  const Vector factor = splat(survivors_factor(step.number));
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

// The factors of the values that follow a mask's bit number `first`.
class MaskedRow {
 public:
  MaskedRow() = default;
  LINSTACK_INLINE MaskedRow(const std::uint8_t* mask, Index first, float factor)
      : bytes_(mask + first / 8), lanes_(bit_of_each_lane() << first % 8), factor_(splat(factor)) {}

  // `at` is a multiple of kLanes.
  LINSTACK_INLINE Vector factors(std::size_t at) const {
    const Words lanes = kLanes % 8 ? lanes_ << at % 8 : lanes_;
    return (load_bits<std::uint32_t>(bytes_ + at / 8) & lanes) == lanes ? factor_ : Vector{};
  }

 private:
  const std::uint8_t* bytes_;
  Words lanes_;
  Vector factor_;
};

// A dropout by itself, on contiguous values.
void drop_task(Address y, Address x, Range values, const std::uint8_t* bits, float factor) {
  const MaskedRow mask(bits, values.begin, factor);
  y += values.begin, x += values.begin;
  for_each_vector(values.size(), [&](Index at, auto part) LINSTACK_ALWAYS {
    put_at(part, y + at, get_at(part, x + at) * mask.factors(at));
  });
}
