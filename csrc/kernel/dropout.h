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
