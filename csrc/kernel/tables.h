// Multiplies by tables of sums, where the left factor is a mask times an outer product.
//
// That is the gradient below a head with one output: each entry is zero, or a number for its row
// times a number for its column. The numbers along the depth go into the panel. What is left is a
// matrix of bits, and one addition from a table of the 16 sums of four rows of the panel does the
// work of four multiply-adds.

// Numbers within these bounds can be multiplied in any order, and three of them do not overflow.
inline bool is_moderate(float magnitude) {
  return magnitude == 0 || (magnitude >= 0x1p-40f && magnitude <= 0x1p40f);
}

// Lines whose entry (i, j) is bit (i, j) * line_factors[i] * place_factors[j], to a few ulps.
struct MaskedOuterProduct {
  static constexpr Index kWords = kBlockDepth / 64;
  static_assert(kSparseRows == kBlockDepth, "the bits are transposed in place");
  // An entry has been rounded up to three times, and is compared with a product of five others.
  static constexpr std::uint32_t kUlps = 16;
  // Rounding leaves most entries much closer. Gaps that are larger throughout are part of the data.
  static constexpr float kTypicalUlps = 2.5f;

  alignas(64) std::uint64_t bits[kWords][kSparseRows];
  alignas(64) float line_factors[kSparseRows], place_factors[kBlockDepth];

  // Finds the factors, and checks every entry against them. Most other matrices fail at line 1.
  bool find(const Factor lines, Index count, Range places, float* buffer) {
    const Index size = places.size(), words = ceil_div(size, 64);
    std::fill_n(place_factors, words * 64, 0.f);
    // The first line's factors have been rounded least, so the others follow from those if they
    // can.
    std::uint64_t first[kWords] = {}, known[kWords] = {};
    bool has_first = false;
    Vector squared_gaps{};
    Index nonzeros = 0;
    for (Index i = 0; i < count; ++i) {
      const float* line = lines.read(i, places, buffer);
      for (Index word = 0; word < words; ++word)
        bits[word][i] = nonzero_bits(line + 64 * word, std::min<Index>(size - 64 * word, 64));
      Index pivot = first_in_both(i, first, words);
      if (pivot < 0) pivot = first_in_both(i, known, words);
      const float factor = line_factors[i] = pivot < 0 ? 1 : line[pivot] / place_factors[pivot];
      if (factor == 0 || !is_moderate(__builtin_fabsf(factor))) return false;
      for (Index word = 0; word < words; ++word) {
        for (std::uint64_t news = bits[word][i] & ~known[word]; news; news &= news - 1) {
          const Index j = 64 * word + __builtin_ctzll(news);
          if (!is_moderate(__builtin_fabsf(place_factors[j] = line[j] / factor))) return false;
        }
        known[word] |= bits[word][i];
        nonzeros += __builtin_popcountll(bits[word][i]);
        if (!has_first) first[word] = known[word];
      }
      has_first = has_first || first_in_both(i, first, words) >= 0;
      if (!fits(line, size, factor, squared_gaps)) return false;
    }
    return sum_lanes(squared_gaps) <= kTypicalUlps * kTypicalUlps * nonzeros;
  }

  // Turns `count` lines of `size` bits into `size` lines of `count`.
  void transpose(Index count, Index size) {
    const Index words = ceil_div(std::max(count, size), 64);
    for (Index word = 0; word < words; ++word)
      std::fill(bits[word] + (64 * word < size ? count : 0), bits[word] + 64 * words, 0);
    for (Index word = 0; word < words; ++word) {
      for (Index other = 0; other < word; ++other)
        std::swap_ranges(bits[word] + 64 * other, bits[word] + 64 * (other + 1),
                         bits[other] + 64 * word);
    }
    for (Index word = 0; word < words; ++word) {
      std::uint64_t low = 0x00000000ffffffff;
      LINSTACK_UNROLL
      for (int step = 32; step; step /= 2, low ^= low << step) {
        for (Index first = 0; first < 64 * words; first += 2 * step) {
          for (std::uint64_t *line = bits[word] + first, *end = line + step; line < end; ++line) {
            const std::uint64_t differ = (line[0] >> step ^ line[step]) & low;
            line[0] ^= differ << step;
            line[step] ^= differ;
          }
        }
      }
    }
    std::swap(line_factors, place_factors);
  }

 private:
  static LINSTACK_INLINE std::uint64_t nonzero_bits(const float* values, Index size) {
    std::uint64_t all = 0;
    const auto add = [&](Index at, auto part) LINSTACK_ALWAYS {
      all |= std::uint64_t{bits_of_lanes(part.get(values + at) != 0.f)} << at;
    };
    size == 64 ? for_each_vector(64, add) : for_each_vector(size, add);
    return all;
  }

  Index first_in_both(Index line, const std::uint64_t* places, Index words) const {
    for (Index word = 0; word < words; ++word)
      if (const std::uint64_t both = bits[word][line] & places[word])
        return 64 * word + __builtin_ctzll(both);
    return -1;
  }

  LINSTACK_INLINE bool fits(const float* line, Index size, float factor,
                            Vector& squared_gaps) const {
    Words gaps{};
    for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector value = part.get(line + at), product = factor * load(place_factors + at);
      const Words gap = (Words(value) - Words(product)) & Words(value != 0.f);
      const Vector ulps = __builtin_convertvector(Integers(gap), Vector);
      gaps |= gap + kUlps;
      squared_gaps += ulps * ulps;
    });
    return !bits_of_lanes(gaps >= 2 * kUlps);
  }
};

struct RowsOfFloats {
  const float* const* starts;
  Index column;

  const float* operator[](Index row) const { return starts[row] + column; }
};

class Tables {
 public:
  static constexpr int kVectors = 4;
  static constexpr Index kColumns = kVectors * kLanes,
                         kDepth = 1024 / kColumns;  // The tables then take 16 KiB.

  // Takes a row and a factor for each step of the depth, and as many rows to fetch meanwhile.
  // Returns whether the rows were moderate.
  __attribute__((noinline)) bool fill(RowsOfFloats panel, const float* factors, Index depth,
                                      RowsOfFloats upcoming) {
    Largest largest;
    for (Index k = 0; k < depth; k += 4) {
      const float *four[4], *later[4];
      Vector scales[4];
      LINSTACK_UNROLL
      for (int j = 0; j < 4; ++j) {
        four[j] = k + j < depth ? panel[k + j] : kZeros.values;
        later[j] = k + j < depth ? upcoming[k + j] : kZeros.values;
        scales[j] = splat(k + j < depth ? factors[k + j] : 0);
      }
      LINSTACK_UNROLL
      for (Index at = 0; at < kColumns; at += kLanes) {
        Vector rows[4], sums[16];
        LINSTACK_UNROLL
        for (int j = 0; j < 4; ++j) {
          rows[j] = scales[j] * largest.note(load(four[j] + at));
          if (at % kLine == 0) __builtin_prefetch(later[j] + at, 0, 2);
        }
        LINSTACK_UNROLL
        for (int set = 0; set < 16; ++set) {
          const int others = set & (set - 1);
          sums[set] = !set     ? Vector{}
                      : others ? sums[others] + rows[__builtin_ctz(set)]
                               : rows[__builtin_ctz(set)];
          store(sums_[k / 4][set] + at, sums[set]);
        }
      }
    }
    for (Index table = ceil_div(depth, 4); table < kDepth / 4; ++table)
      std::fill_n(sums_[table][0], kColumns, 0.f);
    return is_moderate(largest.magnitude());
  }

  // `k` is the panel's first row in the right factor.
  void sweep(const MaskedOuterProduct& left, Index rows, Index k, bool is_last, const Sums& into,
             Lookahead& lookahead) const {
    const auto add = [this, words = left.bits[k / 64], shift = k % 64](
                         Index row, Vector(&sums)[kVectors]) LINSTACK_ALWAYS {
      const std::uint64_t bits = words[row] >> shift;
      Vector own[kVectors];  // A short sum is rounded less than one that goes on from `sums`.
      LINSTACK_UNROLL
      for (int table = 0; table < kDepth / 4; ++table) {
        const float* terms = sum_for(table, bits);
        LINSTACK_UNROLL
        for (int v = 0; v < kVectors; ++v)
          own[v] = table ? own[v] + load(terms + v * kLanes) : load(terms + v * kLanes);
        in_this_order(own);
      }
      LINSTACK_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] += own[v];
    };
    const auto add_and_scale = [add, factors = left.line_factors](
                                   Index row, Vector(&sums)[kVectors]) LINSTACK_ALWAYS {
      add(row, sums);
      LINSTACK_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[v] *= factors[row];
    };
    if (!is_last) return sweep_rows<kVectors, 1, false>(rows, into, lookahead, add);
    into.sinks ? sweep_rows<kVectors, 1, true>(rows, into, lookahead, add_and_scale)
               : sweep_rows<kVectors, 1, false>(rows, into, lookahead, add_and_scale);
  }

 private:
  // It is sums_[table][bits >> 4 * table & 15], in half the instructions. They limit the sweep.
  LINSTACK_INLINE const float* sum_for(int table, std::uint64_t bits) const {
    constexpr Index kBytes = sizeof sums_[0][0];
    const int shift = 4 * table - __builtin_ctzll(kBytes);
    const Index offset = (shift < 0 ? bits << -shift : bits >> shift) & 15 * kBytes;
    return reinterpret_cast<const float*>(reinterpret_cast<const char*>(sums_) + offset) +
           table * 16 * kColumns;
  }

  alignas(64) float sums_[kDepth / 4][16][kColumns];
};
