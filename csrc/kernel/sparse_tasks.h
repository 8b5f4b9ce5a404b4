// How the tasks of a Product and of an OuterProduct hand blocks with many zeros to SparseProduct.

template <class Pointer>
void ProductTask<Pointer>::multiply_by_blocks(Range groups, Cursor rest, Index rows) {
  constexpr Method method = Method::kPacked;
  const Index height = std::min(rows, even_block(rows, kSparseRows, 1));
  if (!costs_of(height).is_worth_a_look()) return multiply_densely(method, groups, rest, rows);
  // Dense blocks that follow each other go together, so that the weights are packed only once.
  Cursor dense = rest;
  Index dense_rows = 0;
  for (; rows > 0; rows -= height) {
    const Index count = std::min(rows, height);
    const Cursor block = rest.split_off(count);
    const Skipping skipping = skipping_for(block, count);
    if (skipping == Skipping::kNone) {
      dense_rows += count;
      continue;
    }
    if (dense_rows) multiply_densely(method, groups, dense.split_off(dense_rows), dense_rows);
    multiply_sparsely(skipping, groups.begin, block, count);
    dense = rest, dense_rows = 0;
  }
  if (dense_rows) multiply_densely(method, groups, dense, dense_rows);
}

template <class Pointer>
SparseCosts ProductTask<Pointer>::costs_of(Index rows) const {
  return {rows, job_.inputs, task_.outputs.size(), false, false};
}

// The rows of x as a left factor.
template <class Pointer>
Factor ProductTask<Pointer>::lines_of(Cursor cursor) const {
  Line* line = scratch_.sparse.left;
  for (Run run; (run = cursor.take(kSparseRows)).count;) {
    const Pointer x = job_.x.at<Pointer>(run, 0);
    const float* scale = job_.input_scale ? job_.input_scale + run.group * job_.inputs : nullptr;
    for (Index row = 0; row < run.count; ++row) *line++ = {x + row * job_.x.row_stride, scale};
  }
  return {true, job_.x.column_stride, scratch_.sparse.left, {}, 0};
}

template <class Pointer>
Skipping ProductTask<Pointer>::skipping_for(Cursor cursor, Index rows) const {
  const Address first = job_.x.at(Cursor(cursor).take(1), 0);
  if (!has_zeros(first, job_.x.column_stride, job_.inputs, scratch_.sparse)) return Skipping::kNone;
  return choose_skipping(lines_of(cursor), rows, job_.inputs, job_.x.is_gradient, costs_of(rows),
                         scratch_.sparse)
      .skipping;
}

// The blocks of depth are those of the tile, so that the sums are rounded alike.
template <class Pointer>
void ProductTask<Pointer>::multiply_sparsely(Skipping skipping, Index first_group, Cursor cursor,
                                             Index rows) {
  const Weights& weights = job_.weights;
  const Address matrix = weights.data + first_group * weights.group_stride;
  const Index depth = even_block(job_.inputs, kBlockDepth, kLine);
  const Range outputs = task_.outputs;
  Factor left = lines_of(cursor);
  for (; left.skipped < job_.inputs; left.skipped += depth) {
    const Range inputs{left.skipped, std::min(left.skipped + depth, job_.inputs)};
    const Address first = matrix + inputs.begin * weights.input_stride;
    const Factor right =
        weights.input_stride == 1
            ? Factor{true, 1, nullptr, first, weights.output_stride}
            : Factor{false, weights.output_stride, nullptr, first, weights.input_stride};
    SparseProduct product(skipping, left, right, rows, inputs.size(), scratch_.sparse,
                          scratch_.lookahead);
    // An absent scale or addend is a constant of only kMaxColumns.
    const Index width = even_block(outputs.size(), kMaxColumns, kFewestUnits * kUnit);
    for (Index output = outputs.begin; output < outputs.end; output += width) {
      const WeightBlock block{matrix, {output, std::min(output + width, outputs.end)}, inputs};
      Sink* sink = scratch_.sparse.sinks;
      Cursor again = cursor;
      for (Run run; (run = again.take(rows)).count;) {
        float* y = job_.y.at<Pointer>(run, output).floats();
        for (Index row = 0; row < run.count; ++row)
          *sink++ = sink_for(run.group, y + row * job_.y.row_stride, block);
      }
      product.run(block.outputs, scratch_.sparse.sinks, [](Flat, Range) {});
    }
  }
}

template <class Pointer>
const Pointer* OuterProductTask<Pointer>::rows_of(const Side& side, const RowBatch& batch) const {
  return &side == &down_ ? batch.down : batch.across;
}

// The batch's rows of one side, as a factor.
template <class Pointer>
Factor OuterProductTask<Pointer>::lines_of(const Side& side, const RowBatch& batch,
                                           Line* lines) const {
  const Pointer* rows = rows_of(side, batch);
  for (Index k = 0; k < batch.count; ++k)
    lines[k] = {rows[k], scale_for(side, batch.group[k], {0, 0})};
  return {false, side.rows.column_stride, lines, {}, 0, side.columns.begin};
}

// Either side may be the one whose zeros are skipped. If it is `across`, the results come out
// transposed.
template <class Pointer>
bool OuterProductTask<Pointer>::added_sparsely(const RowBatch& batch) {
  const Index least = std::min({batch.count, down_.columns.size(), across_.columns.size()});
  if (across_.bias_grad || least < kTileRows) return false;
  SparseScratch& scratch = scratch_.sparse;
  Choice best{Skipping::kNone, 0};
  const Side *left = nullptr, *right = nullptr;
  for (const auto& [side, other] : {std::pair{&down_, &across_}, {&across_, &down_}}) {
    const Index size = side->columns.size(), chunks = ceil_div(size, kSparseRows);
    const SparseCosts costs{ceil_div(size, chunks), batch.count, other->columns.size(), true,
                            side == &across_};
    const Index stride = side->rows.column_stride;
    const Address first = rows_of(*side, batch)[0] + side->columns.begin * stride;
    if (!costs.is_worth_a_look() || !has_zeros(first, stride, size, scratch)) continue;
    Choice choice = choose_skipping(lines_of(*side, batch, scratch.left), batch.count, size,
                                    side->rows.is_gradient, costs, scratch);
    choice.cycles *= chunks;
    if (choice.skipping != Skipping::kNone && (!left || choice.cycles < best.cycles))
      best = choice, left = side, right = other;
  }
  if (!left) return false;
  if (down_.bias_grad) add_batch_to_bias_grad(batch);
  add_sparsely(batch, best.skipping, *left, *right);
  return true;
}

template <class Pointer>
void OuterProductTask<Pointer>::add_sparsely(const RowBatch& batch, Skipping skipping,
                                             const Side& left_side, const Side& right_side) {
  SparseScratch& scratch = scratch_.sparse;
  Factor left = lines_of(left_side, batch, scratch.left);
  Factor right = lines_of(right_side, batch, scratch.right);
  right.skipped = 0;
  const Range all_rows = left_side.columns, all_columns = right_side.columns;
  const bool is_transposed = &left_side == &across_;
  const bool has_sinks = direct_ && weight_grad_ && !is_transposed;
  const Index height = even_block(all_rows.size(), kSparseRows, kLine);
  const Index width = even_block(all_columns.size(), kMaxColumns, kFewestUnits * kUnit);
  for (; left.skipped < all_rows.end; left.skipped += height) {
    const Range rows{left.skipped, std::min(left.skipped + height, all_rows.end)};
    SparseProduct product(skipping, left, right, rows.size(), batch.count, scratch,
                          scratch_.lookahead);
    for (Index first = all_columns.begin; first < all_columns.end; first += width) {
      const Range block{first, std::min(first + width, all_columns.end)};
      for (Index row = 0; has_sinks && row < rows.size(); ++row)
        scratch.sinks[row] = sink_for(rows.begin + row, block);
      product.run(block, has_sinks ? scratch.sinks : nullptr, [&](Flat results, Range columns) {
        if (!is_transposed) return take(results, batch.group[0], rows, columns);
        for (Index at = 0; at < rows.size(); at += kTransposedRows) {
          const Index count = std::min(kTransposedRows, rows.size() - at);
          const Flat turned{scratch.panel, columns.size(), count, kTransposedRows};
          pack_columns<false>(turned, 0, [&](Index row, int) { return results[at + row]; });
          take(turned, batch.group[0], columns, {rows.begin + at, rows.begin + at + count});
        }
      });
    }
  }
}

// Takes part of a group's dy.T @ x to the gradients.
template <class Pointer>
void OuterProductTask<Pointer>::take(Flat product, Index group, Range chunk, Range block) {
  if (direct_ && weight_grad_) {
    for (Index row = 0; row < chunk.size(); ++row)
      sink_for(chunk.begin + row, block).put_all(0, product[row], block.size());
    return;
  }
  std::fill_n(scratch_.across_scale_grad, round_up(block.size(), kLanes), 0.f);
  for (Index row = 0; row < chunk.size(); ++row)
    distribute(product[row], group, chunk.begin + row, block);
  if (across_.scale_grad)
    add_to(across_.scale_grad + group * across_.width + block.begin, scratch_.across_scale_grad,
           block.size());
}

template <class Pointer>
void OuterProductTask<Pointer>::add_batch_to_bias_grad(const RowBatch& batch) {
  const Index stride = down_.rows.column_stride;
  constexpr Index kRowsInAShortSum = 32;  // They are added as floats, and their sum as a double.
  float* const sums = scratch_.other_row;
  for (Index first = down_.columns.begin; first < down_.columns.end; first += kMaxColumns) {
    const Index size = std::min(kMaxColumns, down_.columns.end - first);
    for (Index k = 0; k < batch.count;) {
      const Index group = batch.group[k], end = std::min(k + kRowsInAShortSum, batch.count);
      std::fill_n(sums, round_up(size, kLanes), 0.f);
      for (; k < end && batch.group[k] == group; ++k) {
        const float* row =
            contiguous(batch.down[k] + first * stride, stride, size, nullptr, scratch_.row);
        for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
          store(sums + at, load(sums + at) + part.get(row + at));
        });
      }
      add_to(down_.bias_grad + group * down_.width + first, sums, size);
    }
  }
}
