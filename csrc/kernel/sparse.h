// A product that skips the zeros of its left factor, and the rule that chooses it from the values.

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

// left (rows x depth) times right (depth x columns), with at most kSparseRows and kBlockDepth.
class SparseProduct {
 public:
  SparseProduct(Skipping skipping, const Factor& left, const Factor& right, Index rows, Index depth,
                SparseScratch& scratch, Lookahead& lookahead)
      : skipping_(skipping),
        left_(left),
        right_(right),
        rows_(rows),
        depth_(depth),
        scratch_(scratch),
        lookahead_(lookahead) {}

  // The results go into `sinks`, whose columns are these. Without sinks, it calls take(results,
  // their columns) for each panel.
  template <class Take>
  void run(Range columns, const Sink* sinks, Take take) {
    if (skipping_ == Skipping::kTables && !factor_left()) skipping_ = Skipping::kLists;
    ++(skipping_ == Skipping::kTables ? blocks_by_tables : blocks_by_lists);
    skipping_ == Skipping::kTables ? find_right_rows() : list_left(columns.size());
    for (Range left = columns; left.size() > 0;) {
      const Range panel = first_panel(left);
      const Range next = first_panel({panel.end, columns.end});
      const Flat results{scratch_.carried, rows_, panel.size(), stride_of(panel)};
      const bool is_whole = results.columns == results.stride;
      const Sums into{results.data, true, is_whole ? sinks : nullptr, panel.begin - columns.begin};
      if (skipping_ == Skipping::kTables ? by_tables(panel, next, into)
                                         : by_lists(panel, next, into)) {
        if (!sinks) take(results, panel);
        for (Index row = 0; sinks && !is_whole && row < rows_; ++row)
          sinks[row].put_all(into.column, results[row], results.columns);
        left.begin = panel.end;
      } else {
        // Zero times infinity is NaN, so from here on nothing may be skipped.
        skipping_ = Skipping::kNone;
        list_left(left.size());
      }
    }
  }

 private:
  bool factor_left() const {
    const Index count = left_.runs_along_depth ? rows_ : depth_;
    const Index size = left_.runs_along_depth ? depth_ : rows_;
    if (!scratch_.factored.find(left_, count, {0, size}, scratch_.buffers.lines[0])) return false;
    if (!left_.runs_along_depth) scratch_.factored.transpose(count, size);
    return true;
  }

  __attribute__((noinline)) void list_left(Index columns) {
    const Index span = layer_depth_ = ListedPanels(columns, depth_).layer_depth;
    const Factor left = left_;
    Lists& lists = scratch_.lists;
    lists.start(rows_, depth_, span, skipping_ == Skipping::kNone);
    if (left.runs_along_depth) {
      for (Index row = 0; row < rows_; ++row) {
        const float* line = left.read(row, {0, depth_}, scratch_.buffers.lines[0]);
        for (Index layer = 0, k = 0; k < depth_; ++layer, k += span)
          lists.add(layer, row, line + k, std::min(span, depth_ - k));
      }
      return;
    }
    constexpr Index kRowsAtOnce = 32;
    for (Index layer = 0, k = 0; k < depth_; ++layer, k += span) {
      const Index size = std::min(span, depth_ - k);
      for (Index first = 0; first < rows_; first += kRowsAtOnce) {
        const Range rows{first, std::min(first + kRowsAtOnce, rows_)};
        const Flat block{scratch_.panel, rows.size(), size, round_up(size, kLanes)};
        pack_lines_as_columns(left, k, rows, block, kRowsAtOnce * sizeof(float), scratch_.buffers);
        for (Index row = 0; row < block.depth; ++row)
          lists.add(layer, first + row, block[row], size);
      }
    }
  }

  Range first_panel(Range columns) const {
    if (columns.size() == 0) return columns;
    Index width = Tables::kColumns;
    if (skipping_ != Skipping::kTables)
      width = piece(columns.size(), 0, ListedPanels(columns.size(), depth_).count, kUnit).size();
    return {columns.begin, std::min(columns.begin + width, columns.end)};
  }

  Index stride_of(Range panel) const {
    return skipping_ == Skipping::kTables ? Tables::kColumns : round_up(panel.size(), kUnit);
  }

  // These two return false, before any sink is written, if a number of the right factor rules out
  // their method.
  bool by_lists(Range columns, Range next_columns, const Sums& into) {
    for (Index k = 0; k < depth_; k += layer_depth_) {
      const Range layer = layer_at(k, layer_depth_);
      const Flat panel = packed(layer, columns);
      if (skipping_ == Skipping::kLists && !is_finite(panel)) return false;
      const bool is_last = layer.end == depth_;
      look_ahead(layer_at(is_last ? 0 : layer.end, layer_depth_), is_last ? next_columns : columns);
      scratch_.lists.sweep(k / layer_depth_, panel, sums_in(layer, into), lookahead_);
    }
    return true;
  }

  bool by_tables(Range columns, Range next_columns, const Sums& into) {
    const MaskedOuterProduct& left = scratch_.factored;
    const bool packs = !scratch_.right_rows[0] || columns.size() < Tables::kColumns;
    lookahead_.clear();
    for (Index k = 0; k < depth_; k += Tables::kDepth) {
      const Range layer = layer_at(k, Tables::kDepth);
      const bool is_last = layer.end == depth_;
      const Range next = layer_at(is_last ? 0 : layer.end, Tables::kDepth);
      const Range next_part = is_last ? next_columns : columns;
      RowsOfFloats rows{scratch_.right_rows + k, columns.begin};
      RowsOfFloats upcoming{scratch_.right_rows + next.begin, next_part.begin};
      const float* packed_rows[Tables::kDepth];
      if (packs) {
        const Flat panel = packed(layer, columns);
        for (Index row = 0; row < panel.depth; ++row) packed_rows[row] = panel[row];
        rows = upcoming = {packed_rows, 0};
        look_ahead(next, next_part);
      }
      if (!scratch_.tables.fill(rows, left.place_factors + k, layer.size(), upcoming)) return false;
      scratch_.tables.sweep(left, rows_, k, is_last, sums_in(layer, into), lookahead_);
    }
    return true;
  }

  // Tables are filled from where the right factor lies, if it has plain rows of floats.
  void find_right_rows() const {
    const Factor right = right_;
    const bool is_plain = !right.runs_along_depth && right.stride == 1 &&
                          !right.at(0, 0).is_bfloat16() && !(right.lines && right.lines[0].scale);
    for (Index k = 0; k < round_up(depth_, Tables::kDepth); ++k)
      scratch_.right_rows[k] = is_plain ? right.at(std::min(k, depth_ - 1), 0).floats() : nullptr;
  }

  Range layer_at(Index k, Index size) const { return {k, std::min(k + size, depth_)}; }

  Sums sums_in(Range layer, const Sums& into) const {
    return {into.carried, layer.begin == 0, layer.end == depth_ ? into.sinks : nullptr,
            into.column};
  }

  Flat packed(Range layer, Range columns) const {
    const Flat panel{scratch_.panel, layer.size(), columns.size(), stride_of(columns)};
    pack_panel(right_, layer, columns, panel, scratch_.buffers);
    return panel;
  }

  void look_ahead(Range layer, Range columns) const {
    lookahead_.clear();
    if (right_.stride != 1 || columns.size() == 0) return;
    const Range lines = right_.runs_along_depth ? columns : layer;
    const Range part = right_.runs_along_depth ? layer : columns;
    for (Index line = lines.begin; line < lines.end; ++line)
      lookahead_.add(right_.at(line, part.begin), part.size());
  }

  Skipping skipping_;
  const Factor left_, right_;
  const Index rows_, depth_;
  Index layer_depth_ = 0;
  SparseScratch& scratch_;
  Lookahead& lookahead_;
};
