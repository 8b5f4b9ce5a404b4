// The rule that chooses from a block's values whether to skip its zeros, and how.
//
// The costs were fitted on a Zen 3 with AVX2. `kListedCost` is what a listed multiply-add costs, if
// one at the peak costs 1. For the instruction sets that were not measured it is on the safe side.

enum class Skipping { kNone, kLists, kTables };

struct SparseScratch {
  alignas(64) float panel[kPanelFloats + kMostUnits * kUnit];
  alignas(64) float carried[kSparseRows * kMostUnits * kUnit];
  Lists lists;
  MaskedOuterProduct factored;
  Tables tables;
  LineBuffers buffers;
  Line left[kSparseRows], right[kBlockDepth];
  const float* right_rows[kBlockDepth];
  Sink sinks[kSparseRows];
};

// Cuts columns into panels of near-equal width, and the depth into layers that fit the widest.
struct ListedPanels {
  Index count, layer_depth;

  ListedPanels(Index columns, Index depth) {
    const Index units = ceil_div(columns, kUnit);
    count = std::max(units / kFewestUnits, ceil_div(units, kMostUnits));
    layer_depth = even_block(depth, panel_depth(ceil_div(units, count) * kUnit), 8);
  }
};

// Estimates the cycles that each method takes for one product.
struct SparseCosts {
  Index rows, depth, columns;
  bool transposes_left, transposes_results;

  double by_tiles() const {
    return 1.06 * rows * depth * ceil_div(columns, kLanes) / 2 + 0.3 * depth * columns;
  }

  double by_lists(double nonzero_share) const {
    const ListedPanels panels(columns, std::min(depth, kBlockDepth));
    // With fewer sums than it takes to keep the multipliers busy, a panel is no faster.
    const Index units = std::max(ceil_div(columns, kUnit), kFewestUnits * panels.count);
    const double terms = nonzero_share * depth + 4. * ceil_div(depth, panels.layer_depth);
    return rows * terms * units * kUnitVectors / 2 * kListedCost +
           (kListingCost + 0.4 * transposes_left) * rows * depth + copies();
  }

  double by_tables() const {
    const double vectors = round_up(columns, Tables::kColumns) / kLanes;
    return (0.16 * kListedCost * rows + 6) * round_up(depth, Tables::kDepth) * vectors +
           0.6 * rows * depth + copies();
  }

  // Whether any share of zeros could repay looking at the values.
  bool is_worth_a_look() const {
    return !kMultipliesPairs && by_tiles() >= 40000 && by_lists(0.1) < by_tiles();
  }

 private:
  double copies() const {
    return (0.8 * depth + 0.9 * transposes_results * rows * ceil_div(depth, kBlockDepth)) * columns;
  }
};

struct Choice {
  Skipping skipping;
  double cycles;
};

inline Index count_nonzeros(const float* values, Index size) {
  Integers counts{};
  for_each_vector(size, [&](Index at, auto part) { counts -= part.get(values + at) != 0.f; });
  return static_cast<Index>(sum_lanes(__builtin_convertvector(counts, Vector)));
}

// A glance at the first line of a block, which is all that a dense one pays.
inline bool has_zeros(Address line, Index stride, Index size, SparseScratch& scratch) {
  size = std::min<Index>(size, 128);
  return count_nonzeros(contiguous(line, stride, size, nullptr, scratch.buffers.lines[0]), size) <
         size;
}

// Looks at a few of the lines of a left factor, of which there are `count`, each of `size` numbers.
inline Choice choose_skipping(const Factor& left, Index count, Index size, bool is_gradient,
                              const SparseCosts& costs, SparseScratch& scratch) {
  Choice best{Skipping::kNone, costs.by_tiles()};
  const Index samples = std::min<Index>(count, best.cycles < 400000 ? 4 : 8);
  const Index length = std::min(size, kBlockDepth);
  float* const buffer = scratch.buffers.lines[0];
  double nonzeros = 0;
  for (Index sample = 0; sample < samples; ++sample) {
    const Index first = (size - length) * sample / samples;
    nonzeros += count_nonzeros(left.read(count * sample / samples, {first, first + length}, buffer),
                               length);
  }
  const double share = nonzeros / (samples * length);
  if (const double cycles = costs.by_lists(share); cycles < best.cycles)
    best = {Skipping::kLists, cycles};
  if (is_gradient && costs.by_tables() < best.cycles &&
      scratch.factored.find(left, std::min<Index>(count, 8), {0, std::min<Index>(size, 32)},
                            buffer))
    best = {Skipping::kTables, costs.by_tables()};
  return best;
}
