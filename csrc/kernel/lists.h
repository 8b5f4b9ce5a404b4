// Skips zeros with a list of the other values of each row.
//
// Each sum takes the same terms in the same order as in the dense tile, less those that are zero.
// So the result is the same to the last bit, as long as the panel is finite.

// The deepest panel of this width that fits.
constexpr Index panel_depth(Index width) {
  return std::min<Index>(kPanelFloats / width / 8 * 8, 128);
}

#ifdef LINSTACK_X86_INTRINSICS
// For each byte, the positions of the bits that are set.
struct SetBits {
  alignas(32) std::uint32_t words[256][8] = {};
  std::uint64_t bytes[256] = {};

  constexpr SetBits() {
    for (int byte = 0; byte < 256; ++byte)
      for (std::uint64_t bit = 0, count = 0; bit < 8; ++bit)
        if (byte >> bit & 1) words[byte][count] = bit, bytes[byte] |= bit << 8 * count++;
  }
};
constexpr SetBits kSetBits;
constexpr double kListingCost = 0.8;  // Cycles for each value, zero or not.
#else
constexpr double kListingCost = 2;
#endif

// The depth is cut into layers, each as deep as a panel. A row has a list in each layer.
class Lists {
 public:
  // Loads limit the sweep, so it reads this many values and positions at once.
  static constexpr Index kBatch = 4;

  void start(Index rows, Index depth, Index layer_depth, bool keeps_zeros) {
    rows_ = rows, keeps_zeros_ = keeps_zeros;
    for (Index layer = 0; layer * layer_depth < depth; ++layer)
      starts_[layer][0] = static_cast<std::uint32_t>(layer * (rows * layer_depth + kLine));
  }

  // The rows of each layer must come in order.
  LINSTACK_INLINE void add(Index layer, Index row, const float* line, Index size) {
    Index count = starts_[layer][row], k = 0;
    const bool keeps_zeros = keeps_zeros_;
#ifdef LINSTACK_X86_INTRINSICS
    for (; k + 32 <= size; k += 32) count = add_eights<4>(count, line, k, keeps_zeros);
    if (k + 16 <= size) count = add_eights<2>(count, line, k, keeps_zeros), k += 16;
    if (k + 8 <= size) count = add_eights<1>(count, line, k, keeps_zeros), k += 8;
#endif
    for (; k < size; ++k) {
      values_[count] = line[k];
      positions_[count] = static_cast<std::uint8_t>(k);
      count += (line[k] != 0.f) | keeps_zeros;
    }
    // The padding is zeros, times the row of zeros that follows a panel.
    store(values_ + count, Quad{});
    std::memset(positions_ + count, static_cast<int>(size), kBatch);
    starts_[layer][row + 1] = static_cast<std::uint32_t>((count + kBatch - 1) & -kBatch);
  }

  void sweep(Index layer, Flat panel, const Sums& into, Lookahead& lookahead) const {
    std::fill_n(panel[panel.depth], panel.stride, 0.f);
    with_constant<kMostUnits>(panel.stride / kUnit, [&](auto units) {
      constexpr int kVectors = decltype(units)::value * kUnitVectors;
      const auto add = [this, starts = starts_[layer], right = panel.data](
                           Index row, Vector(&sums)[kVectors]) LINSTACK_ALWAYS {
        for (Index at = starts[row], end = starts[row + 1]; at < end; at += kBatch)
          add_batch(at, right, sums);
      };
      into.sinks ? sweep_rows<kVectors, 3, true>(rows_, into, lookahead, add)
                 : sweep_rows<kVectors, 3, false>(rows_, into, lookahead, add);
    });
  }

 private:
#ifdef LINSTACK_X86_INTRINSICS
  // Stores that take turns between two arrays are slower than one array's and then the other's.
  template <int Count>
  LINSTACK_INLINE Index add_eights(Index count, const float* line, Index k, bool keeps_zeros) {
    unsigned kept[Count];
    float* values = values_ + count;
    LINSTACK_UNROLL
    for (int at = 0; at < Count; values += __builtin_popcount(kept[at++])) {
      const Oct eight = load<Oct>(line + k + 8 * at);
      kept[at] = _mm256_movemask_ps(__m256(eight != 0.f)) | 255 * keeps_zeros;
      store(values, _mm256_permutevar8x32_ps(eight, load_bits<__m256i>(kSetBits.words[kept[at]])));
    }
    LINSTACK_UNROLL
    for (int at = 0; at < Count; count += __builtin_popcount(kept[at++])) {
      const std::uint64_t positions = kSetBits.bytes[kept[at]] + (k + 8 * at) * 0x0101010101010101;
      std::memcpy(positions_ + count, &positions, 8);
    }
    return count;
  }
#endif

  template <int Vectors>
  LINSTACK_INLINE void add_batch(Index at, const float* panel, Vector (&sums)[Vectors]) const {
    std::uint64_t positions = load_bits<std::uint32_t>(positions_ + at);
    const Vector values = load_into_each_quad(values_ + at);
    const auto add = [&](Vector value) LINSTACK_ALWAYS {
      const float* right = in_a_register(panel + (positions & 255) * Vectors * kLanes);
      positions >>= 8;
      LINSTACK_UNROLL
      for (int v = 0; v < Vectors; ++v) sums[v] += value * load(right + v * kLanes);
      in_this_order(sums);
    };
    add(shuffle<0, 0, 0, 0>(values, values));
    add(shuffle<1, 1, 1, 1>(values, values));
    add(shuffle<2, 2, 2, 2>(values, values));
    add(shuffle<3, 3, 3, 3>(values, values));
  }

  static constexpr Index kShallowest = panel_depth(kMostUnits * kUnit);
  static constexpr Index kMostLayers = ceil_div(kBlockDepth, kShallowest);
  // The last store of a layer may reach past its last list.
  static constexpr Index kCapacity = kSparseRows * kBlockDepth + kMostLayers * kLine;

  alignas(64) float values_[kCapacity];
  alignas(64) std::uint8_t positions_[kCapacity];
  std::uint32_t starts_[kMostLayers][kSparseRows + 1];
  Index rows_;
  bool keeps_zeros_;
};
