// A product that skips the zeros of its left factor, panel by panel of its right one.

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
