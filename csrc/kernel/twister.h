// The masks of torch's own dropout, from the state of its Mersenne Twister.
//
// Torch takes two words for each value. The low 21 bits of the first and all of the second make a
// 53-bit number, and the value stays if that is below a limit.

// The generator's words form one sequence, of which its state is the current block.
class WordStream {
 public:
  static constexpr Index kBlocks = 4, kMostValues = kBlocks * Twister::kWords / 2;

  explicit WordStream(const Twister& state) : used_(state.used) {
    std::memcpy(words_, state.words, sizeof state.words);
  }

  // The words of so many values, which are valid until the next call.
  LINSTACK_INLINE const std::uint32_t* take(Index values) {
    if (block_) std::memcpy(words_, words_ + block_, sizeof Twister::words);
    const Index first = used_, end = first + 2 * values;
    block_ = (end - 1) / Twister::kWords * Twister::kWords;
    used_ = end - block_;
    LINSTACK_UNROLL
    for (Index at = 0; at < block_; at += kLanes) {
      const Words upper = load_bits<Words>(words_ + at), lower = load_bits<Words>(words_ + at + 1);
      const Words odd = Words(Integers(lower << 31) >> 31) & 0x9908b0df;
      const Words joined = (upper & 0x80000000) | (lower & 0x7fffffff);
      const Words next = load_bits<Words>(words_ + at + 397) ^ joined >> 1 ^ odd;
      std::memcpy(words_ + at + Twister::kWords, &next, sizeof next);
    }
    return words_ + first;
  }

  void save(Twister& state) const {
    std::memcpy(state.words, words_ + block_, sizeof state.words);
    state.used = used_;
  }

 private:
  // The last vectors of a mask read past its words.
  alignas(64) std::uint32_t words_[(kBlocks + 1) * Twister::kWords + 32] = {};
  Index block_ = 0, used_;
};

template <class Word>
LINSTACK_INLINE Word tempered(Word word) {
  word ^= word >> 11;
  word ^= word << 7 & 0x9d2c5680;
  word ^= word << 15 & 0xefc60000;
  return word ^ word >> 18;
}

template <int... Lane>
LINSTACK_INLINE Words every_second(const std::uint32_t* words,
                                   std::integer_sequence<int, Lane...>) {
  const Words first = load_bits<Words>(words), second = load_bits<Words>(words + kLanes);
#ifdef __clang__
  return __builtin_shufflevector(first, second, 2 * Lane...);
#else
  return __builtin_shuffle(first, second, Words{2 * Lane...});
#endif
}

LINSTACK_INLINE void words_to_bits(const std::uint32_t* words, Index values, std::uint64_t limit,
                                   std::uint8_t* bits) {
  constexpr std::uint32_t kHighBits = (1 << 21) - 1;
  const Integers high_limit = Integers{} + static_cast<std::int32_t>(limit >> 32);
  Integers ties{};
  for (Index at = 0; at < values; at += 16) {
    std::uint16_t sixteen = 0;
    LINSTACK_UNROLL
    for (int lane = 0; lane < 16; lane += kLanes) {
      const Words firsts =
          every_second(words + 2 * (at + lane), std::make_integer_sequence<int, kLanes>{});
      const Integers high = Integers(tempered(firsts) & kHighBits);
      sixteen |= bits_of_lanes(high < high_limit) << lane;
      ties |= high == high_limit;
    }
    std::memcpy(bits + at / 8, &sixteen, sizeof sixteen);
  }
  // The second word decides for one value in two million.
  if (!bits_of_lanes(ties)) return;
  for (Index at = 0; at < values; ++at) {
    const std::uint64_t high = tempered(words[2 * at]) & kHighBits;
    if ((high << 32 | tempered(words[2 * at + 1])) < limit) bits[at / 8] |= 1 << at % 8;
  }
}

// Draws these values of a mask that starts at `state`, and leaves the state behind the last one.
// The first of them is a multiple of 16.
void draw_mask_task(Twister& state, Range values, std::uint64_t limit, std::uint8_t* bits) {
  WordStream stream(state);
  for (Index at = 0, count; at < values.end; at += count) {
    count = std::min((at < values.begin ? values.begin : values.end) - at, stream.kMostValues);
    const std::uint32_t* words = stream.take(count);
    if (at >= values.begin) words_to_bits(words, count, limit, bits + at / 8);
  }
  stream.save(state);
}
