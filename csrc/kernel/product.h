// One task of a Product: picks a method for each weight matrix and feeds it panels of rows.

enum class Method {
  kPacked,   // the tile, on packed weights
  kInPlace,  // the tile, on weights that are contiguous along the outputs
  kDots,     // dot products, on weights that are contiguous along the inputs or few enough to copy
  kShallow,  // a loop for very few inputs
};

constexpr Index kDotDepth = 2048;
constexpr Index kFewOutputs = kLanes / 2;

inline Method cheapest_method(const Product& job, Index rows, Index outputs) {
  const bool has_float_rows = !job.x.data.is_bfloat16() && !job.y.data.is_bfloat16();
  if (job.inputs <= kShallowDepth && !job.column_sums && has_float_rows) return Method::kShallow;
  if (outputs <= kFewOutputs && job.inputs >= 2 * kLanes) return Method::kDots;
  // Packing costs about as much as multiplying by a panel or two.
  if (rows <= 2 * kTileRows && job.weights.input_stride == 1 && job.inputs >= 2 * rows * 4)
    return Method::kDots;
  if (rows <= kTileRows && job.weights.output_stride == 1 && job.inputs) return Method::kInPlace;
  return Method::kPacked;
}

// Where a bfloat16 result takes several blocks of depth, this many of its sums wait as floats.
constexpr Index kSumColumns = 256, kSumFloats = 256 * (kSumColumns + kLine);

struct ProductScratch {
  alignas(64) float sums[kSumFloats];
  union {
    WeightScratch weights;
    SparseScratch sparse;
  };
  alignas(64) float rows[kTileRows][kDotDepth + kLine];
  alignas(64) float results[kTileRows][kMaxColumns];
  alignas(64) float row[kMaxColumns];
  InPlace in_place;
  Lookahead lookahead;
};
static_assert(sizeof(ProductScratch) <= kScratchBytes);

template <class Pointer>
class ProductTask {
 public:
  ProductTask(const Product& job, const Task& task, ProductScratch& scratch)
      : job_(job), task_(task), scratch_(scratch) {}

  void run() {
    const Range groups = task_.groups;
    if (job_.column_sums)
      for (Index group = groups.begin; group < groups.end; ++group)
        std::fill_n(job_.column_sums + group * job_.outputs + task_.outputs.begin,
                    task_.outputs.size(), 0.f);
    if (job_.weights.shared) return multiply(groups);
    for (Index group = groups.begin; (group = job_.grouping.first_with_rows(group)) < groups.end;
         ++group)
      multiply({group, group + 1});
  }

 private:
  static bool is_bfloat16(Pointer address) { return address.is_bfloat16(); }

  // Where the rows of a panel lie, at the current block's first columns.
  struct PanelRows {
    int count;
    Index group[kTileRows];
    Pointer x[kTileRows], against[kTileRows], y[kTileRows];
  };

  // All blocks of the one matrix that `groups` use.
  void multiply(Range groups) {
    Index rows = 0;
    for (Index group = groups.begin; group < groups.end; ++group)
      rows += piece(job_.grouping.count(group), task_.slice, task_.slices).size();
    if (rows == 0) return;

    const Range outputs = task_.outputs;
    const Method method = job_.typical_rows ? cheapest_method(job_, job_.typical_rows, job_.outputs)
                                            : cheapest_method(job_, rows, outputs.size());
    Cursor rest(job_.grouping, task_, groups);
    const bool may_skip =
        method == Method::kPacked && !job_.column_sums && !is_bfloat16(job_.y.data);
    may_skip ? multiply_by_blocks(groups, rest, rows)
             : multiply_densely(method, groups, rest, rows);
  }

  // These are in sparse_tasks.h.
  void multiply_by_blocks(Range groups, Cursor rest, Index rows);
  SparseCosts costs_of(Index rows) const;
  Factor lines_of(Cursor cursor) const;
  Skipping skipping_for(Cursor cursor, Index rows) const;
  void multiply_sparsely(Skipping skipping, Index first_group, Cursor cursor, Index rows);

  void multiply_densely(Method method, Range groups, Cursor rest, Index rows) {
    const Range outputs = task_.outputs;
    in_pairs_ = kMultipliesPairs &&
                (method == Method::kPacked ||
                 (method == Method::kDots &&
                  lies_in_pairs(job_.weights.data, job_.weights.input_stride, job_.inputs)));
    const Index most_depth = method == Method::kDots ? kDotDepth : kBlockDepth * (1 + in_pairs_);
    const Index depth = even_block(job_.inputs, most_depth, kLine);
    const bool keeps_sums = is_bfloat16(job_.y.data) && job_.inputs > depth;
    const Index most_width = method != Method::kPacked ? kMaxColumns
                             : keeps_sums              ? kSumColumns
                                                       : kBlockColumns;
    const Index width = even_block(outputs.size(), most_width, kTileColumns);
    sum_stride_ = round_up(std::min(width, outputs.size()), kLine) + kLine;
    const Index height = keeps_sums ? even_block(rows, kSumFloats / sum_stride_, 1) : rows;

    const Address matrix = job_.weights.data + groups.begin * job_.weights.group_stride;
    const auto block_at = [&](Address start, Index output, Index input) {
      return WeightBlock{start,
                         {output, std::min(output + width, outputs.end)},
                         {input, std::min(input + depth, job_.inputs)}};
    };
    const auto block_after = [&](const WeightBlock& block, bool has_more_rows) {
      if (block.inputs.end < job_.inputs)
        return block_at(matrix, block.outputs.begin, block.inputs.end);
      if (block.outputs.end < outputs.end) return block_at(matrix, block.outputs.end, 0);
      if (has_more_rows) return block_at(matrix, outputs.begin, 0);
      if (groups.end == task_.groups.end) return WeightBlock{matrix, {0, 0}, {0, 0}};
      return block_at(matrix + job_.weights.group_stride, outputs.begin, 0);
    };

    for (; rows > 0; rows -= height) {
      const Cursor cursor = rows > height ? rest.split_off(height) : rest;
      for (WeightBlock block = block_at(matrix, outputs.begin, 0);;) {
        const WeightBlock next = block_after(block, rows > height);
        switch (method) {
          case Method::kPacked:
            by_packed_tiles(cursor, std::min(rows, height), block, next);
            break;
          case Method::kInPlace:
            by_tiles_in_place(cursor, block);
            break;
          case Method::kDots:
            by_dots(cursor, block);
            break;
          case Method::kShallow:
            by_shallow_loop(cursor, block);
            break;
        }
        if (block.inputs.end == job_.inputs && block.outputs.end == outputs.end) break;
        block = next;
      }
    }
  }

  // A row as the current method multiplies it.
  LINSTACK_INLINE const float* elements(Address row, Index stride, Index size, const float* scale,
                                        float* buffer) const {
    if (kMultipliesPairs && in_pairs_) return in_pairs(row, stride, size, scale, buffer);
    return contiguous(row, stride, size, scale, buffer);
  }

  void by_packed_tiles(Cursor cursor, Index rows, const WeightBlock& block,
                       const WeightBlock& next) {
    const Weights& weights = job_.weights;
    const Packed packed = packed_weights(weights, block, scratch_.weights);
    const bool by_columns = weights.input_stride == 1;

    // Each panel fetches the next panel's rows and its share of the next block of weights.
    const Index spans = (by_columns ? next.outputs : next.inputs).size();
    const Index span_size = (by_columns ? next.inputs : next.outputs).size();
    const Index span_stride = by_columns ? weights.output_stride : weights.input_stride;
    if (has_brief_panels(packed)) {
      scratch_.lookahead.clear();
      for (Index span = 0; span < spans; ++span)
        scratch_.lookahead.add(next.corner(weights) + span * span_stride, span_size);
      return sweep_briskly(cursor, block, packed);
    }
    const Index share = ceil_div(spans, ceil_div(rows, kTileRows));
    Index span = 0;
    Lookahead& lookahead = scratch_.lookahead;
    for_each_panel(cursor, block, [&](const Panel& panel, const PanelRows& following) {
      lookahead.clear();
      if (job_.x.column_stride == 1)
        for (int row = 0; row < following.count; ++row)
          lookahead.add(following.x[row], block.inputs.size());
      if (is_bfloat16(job_.y.data) && block.inputs.end == job_.inputs)
        for (int row = 0; row < following.count; ++row)
          lookahead.add(following.y[row], packed.columns);
      lookahead.shorten_to(packed.depth / 4 * ceil_div(packed.columns, kTileColumns));
      for (const Index end = std::min(span + share, spans); span < end; ++span)
        lookahead.add(next.corner(weights) + span * span_stride, span_size);
      Upcoming upcoming;
      upcoming.count = panel.count;
      for (int row = 0; row < panel.count; ++row) upcoming.rows[row] = panel.sinks[row].target;
      sweep_packed<1, kMultipliesPairs>(panel, packed, upcoming, lookahead);
    });
  }

  // Whether preparing each panel would rival multiplying it, and `sweep_briskly` can spare that.
  bool has_brief_panels(const Packed& packed) const {
    return packed.depth <= 4 * kLine && !job_.input_scale && !job_.column_sums &&
           job_.x.column_stride == 1 && !kMultipliesPairs && !is_bfloat16(job_.x.data) &&
           !is_bfloat16(job_.y.data);
  }

  void sweep_briskly(Cursor cursor, const WeightBlock& block, const Packed& packed) {
    const Index x_stride = job_.x.row_stride, y_stride = job_.y.row_stride;
    const Index ahead = job_.grouping.starts && !job_.grouping.run ? 0 : 2 * kTileRows * x_stride;
    Panel panel;
    Upcoming upcoming;
    int count = 0;
    const auto sweep = [&] {
      upcoming.count = panel.count = count;
      sweep_packed<1, kMultipliesPairs>(panel, packed, upcoming, scratch_.lookahead);
      count = 0;
    };
    for (Run run; (run = cursor.take(job_.grouping.total)).count;) {
      const float* x = job_.x.at<Pointer>(run, block.inputs.begin).floats();
      Sink sink = sink_for(run.group, job_.y.at<Pointer>(run, block.outputs.begin).floats(), block);
      const Index addend_stride = sink.addend == sink.target ? y_stride : 0;
      for (Index row = 0; row < run.count; ++row, x += x_stride) {
        for (Index k = 0; k < packed.depth; k += kLine) __builtin_prefetch(x + ahead + k);
        panel.rows[count] = x;
        panel.sinks[count] = sink;
        upcoming.rows[count] = sink.target;
        sink.target += y_stride;
        sink.addend += addend_stride;
        if (++count == kTileRows) sweep();
      }
    }
    if (count) sweep();
  }

  void by_tiles_in_place(Cursor cursor, const WeightBlock& block) {
    InPlace& weights = scratch_.in_place;
    for (Index k = 0; k < block.inputs.size(); ++k)
      weights.rows[k] = (block.corner(job_.weights) + k * job_.weights.input_stride).floats();
    weights.seal(block.inputs.size(), block.outputs.size());
    const auto sweep = is_bfloat16(block.matrix) ? sweep_in_place<Bfloat> : sweep_in_place<float>;
    for_each_panel(cursor, block,
                   [&](const Panel& panel, const PanelRows&) { sweep(panel, weights); });
  }

  void by_dots(Cursor cursor, const WeightBlock& block) {
    const Index depth = block.inputs.size(), count = block.outputs.size();
    Address columns = block.corner(job_.weights);
    Index stride = job_.weights.output_stride;
    if (job_.weights.input_stride != 1) {
      static_assert(kFewOutputs * kDotDepth <= kPackedFloats);
      for (Index column = 0; column < count; ++column)
        for (Index k = 0; k < depth; ++k)
          scratch_.weights.packed[column * depth + k] =
              (columns + (column * stride + k * job_.weights.input_stride)).value();
      columns = scratch_.weights.packed;
      stride = depth;
    }
    for_each_panel(cursor, block, [&](const Panel& panel, const PanelRows& following) {
      for (int row = 0; row < following.count; ++row)
        for (Index k = 0; k < std::min<Index>(depth, 8 * kLine); k += kLine)
          __builtin_prefetch((following.x[row] + k).floats());
      if (kMultipliesPairs && in_pairs_) {
        sweep_dots<kMultipliesPairs>(panel, columns.as<Bfloat>(), stride, count, depth / 2);
      } else if (is_bfloat16(columns)) {
        sweep_dots<false>(panel, columns.as<Bfloat>(), stride, count, depth);
      } else {
        sweep_dots<false>(panel, columns.floats(), stride, count, depth);
      }
    });
  }

  void by_shallow_loop(Cursor cursor, const WeightBlock& block) {
    static constexpr Index kRowsAtOnce = 256;  // they stay in cache from column to column
    const float* weights[kShallowDepth];
    for (Index k = 0; k < job_.inputs; ++k)
      weights[k] = block.row(job_.weights, k, scratch_.results[k]);
    if (job_.inputs == 0) weights[0] = kZeros.values;
    for (Run run; (run = cursor.take(kRowsAtOnce)).count;) {
      const Sink sink =
          sink_for(run.group, job_.y.at<Pointer>(run, block.outputs.begin).floats(), block);
      ShallowRows rows{run.count,
                       kZeros.values,
                       0,
                       0,
                       kOnes.values,
                       sink,
                       job_.y.row_stride,
                       sink.addend == sink.target ? job_.y.row_stride : 0};
      if (job_.inputs > 0) {
        rows.x = job_.x.at<Pointer>(run, 0).floats();
        rows.x_stride = job_.x.row_stride;
        rows.x_column_stride = job_.x.column_stride;
        if (job_.input_scale) rows.input_scale = job_.input_scale + run.group * job_.inputs;
      }
      with_constant<kShallowDepth>(job_.inputs, [&](auto depth) {
        shallow_rows<decltype(depth)::value>(rows, weights, block.outputs.size());
      });
    }
  }

  LINSTACK_INLINE Sink sink_for(Index group, float* y, const WeightBlock& block) const {
    const Index at = group * job_.outputs + block.outputs.begin;
    const bool adds = job_.adds || block.inputs.begin > 0 || (job_.summed && group > 0);
    return {y, job_.output_scale ? job_.output_scale + at : kOnes.values,
            adds        ? y
            : job_.bias ? job_.bias + at
                        : kZeros.values};
  }

  LINSTACK_INLINE void take_rows(Cursor& cursor, const WeightBlock& block, PanelRows& rows) const {
    int count = 0;
    for (Run run; count < kTileRows && (run = cursor.take(kTileRows - count)).count;) {
      const Pointer x = job_.x.at<Pointer>(run, block.inputs.begin),
                    y = job_.y.at<Pointer>(run, block.outputs.begin);
      for (Index row = 0; row < run.count; ++row, ++count) {
        rows.group[count] = run.group;
        rows.x[count] = x + row * job_.x.row_stride;
        rows.y[count] = y + row * job_.y.row_stride;
        if (job_.column_sums)
          rows.against[count] =
              job_.against.at<Pointer>(run, block.outputs.begin) + row * job_.against.row_stride;
      }
    }
    rows.count = count;
  }

  // Calls sweep(panel, the rows of the panel after it) until the cursor runs out.
  template <class Sweep>
  LINSTACK_INLINE void for_each_panel(Cursor& cursor, const WeightBlock& block, Sweep sweep) {
    PanelRows both[2];
    take_rows(cursor, block, both[0]);
    float* sums = scratch_.sums;  // Those of the panel's first row.
    for (int now = 0; both[now].count; now ^= 1) {
      const PanelRows& rows = both[now];
      take_rows(cursor, block, both[now ^ 1]);
      Panel panel;
      panel.count = rows.count;
      panel.step = 1;
      Sink sinks[kTileRows];
      Sink* const finals = job_.column_sums ? sinks : panel.sinks;
      for (int row = 0; row < rows.count; ++row) {
        const Index group = rows.group[row];
        const float* scale = job_.input_scale;
        if (scale) scale += group * job_.inputs + block.inputs.begin;
        panel.rows[row] = elements(rows.x[row], job_.x.column_stride, block.inputs.size(), scale,
                                   scratch_.rows[row]);
        float* y = is_bfloat16(job_.y.data) ? sums + row * sum_stride_ : rows.y[row].floats();
        finals[row] = sink_for(group, y, block);
        if (job_.column_sums) panel.sinks[row] = overwrite(scratch_.results[row]);
      }
      sweep(panel, both[now ^ 1]);
      if (job_.column_sums) add_to_column_sums(rows, sinks, block);
      if (!is_bfloat16(job_.y.data)) continue;
      for (int row = 0; row < rows.count && block.inputs.end == job_.inputs; ++row)
        round_row(rows.y[row], finals[row].target, block.outputs.size());
      if (block.inputs.size() < job_.inputs) sums += rows.count * sum_stride_;
    }
  }

  // Takes a panel's unscaled results to `column_sums`, and on to y if there is one.
  void add_to_column_sums(const PanelRows& rows, const Sink* sinks, const WeightBlock& block) {
    const Index columns = block.outputs.size();
    for (int row = 0; row < rows.count; ++row) {
      const float* result = scratch_.results[row];
      const float* against =
          contiguous(rows.against[row], job_.against.column_stride, columns, nullptr, scratch_.row);
      float* column_sums = job_.column_sums + rows.group[row] * job_.outputs + block.outputs.begin;
      Sink{column_sums, against, column_sums}.put_all(0, result, columns);
      if (job_.y.data) sinks[row].put_all(0, result, columns);
    }
  }

  const Product job_;
  const Task& task_;
  ProductScratch& scratch_;
  bool in_pairs_ = false;  // These two are set for each matrix.
  Index sum_stride_ = 0;
};
