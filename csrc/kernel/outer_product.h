// One task of an OuterProduct: the gradients of the parameters.
//
// The sum runs over rows, a batch of them at a time. The columns of one operand (`down`, as a rule
// dy) become panels, and those of the other (`across`) the block.

// One of the two operands, and everything that is indexed by its columns.
struct Side {
  Rows rows;
  Range columns;
  Index width;
  const float* scale;
  double *scale_grad, *bias_grad;
  Index weight_stride, weight_grad_stride;
  Index first_in_weight_grad = 0;
};

template <class Pointer>
struct RowBatchOf {
  Index count;
  static constexpr Index kMost = kMultipliesPairs ? 2 * kBlockDepth : kBlockDepth;
  Index group[kMost];
  Pointer down[kMost], across[kMost];
};

// A bfloat16 gradient is summed as floats, in parts of at most this size.
constexpr Index kPartOutputs = 3 * ColumnPanels::kColumns, kPartInputs = 256;

struct OuterScratch {
  alignas(64) float part[kPartOutputs * kPartInputs];
  union {
    alignas(64) float block[kPackedFloats];
    SparseScratch sparse;
  };
  ColumnPanels panels;
  alignas(64) float results[kTileRows][kMaxColumns];
  alignas(64) float row[kMaxColumns], other_row[kMaxColumns];
  alignas(64) float across_scale_grad[kMaxColumns];
  alignas(64) char batches[2 * sizeof(RowBatchOf<Address>)];
  InPlace in_place;
  Lookahead lookahead;
};
static_assert(sizeof(OuterScratch) <= kScratchBytes);

inline void add_to(double* sums, const float* values, Index size) {
  for (Index at = 0; at < size; ++at) sums[at] += values[at];
}

template <class Pointer>
class OuterProductTask {
  using RowBatch = RowBatchOf<Pointer>;
  static constexpr Index kTransposedRows = kPanelFloats / (kMostUnits * kUnit);

 public:
  OuterProductTask(const OuterProduct& job, const OuterSums& sums, const Task& task,
                   OuterScratch& scratch)
      : job_(job), task_(task), scratch_(scratch) {
    const Weights& weights = job.weights;
    const bool only_bias = !job.weight_grad && !job.r_grad && !job.s_grad;
    const Range inputs = only_bias ? Range{0, 0} : task.inputs;
    down_ = {job.dy,      task.outputs,   job.outputs,           job.s,
             sums.s_grad, sums.bias_grad, weights.output_stride, job.inputs};
    across_ = {job.x, inputs, job.inputs, job.r, sums.r_grad, nullptr, weights.input_stride, 1};
    if (job.weight_grad.is_bfloat16()) {
      down_.weight_grad_stride = inputs.size();
      down_.first_in_weight_grad = task.outputs.begin;
      across_.first_in_weight_grad = inputs.begin;
    }
    // Vectors run along the outputs when the inputs are too few to fill them. The bias gradient
    // then comes from a column of ones next to the inputs.
    const Index few = inputs.size(), rows = job.grouping.total / job.grouping.groups / task.slices;
    const bool wastes_lanes = 3 * round_up(few, kLanes) >= 4 * (few + 1) && rows >= 64 &&
                              task.outputs.size() >= 4 * kLanes;
    const bool swapped = few < std::min<Index>(kTileRows, task.outputs.size()) || wastes_lanes;
    static_assert(3 * kLanes < ColumnPanels::kColumns, "swapped inputs must fit in one chunk");
    if (swapped) std::swap(down_, across_);
    merged_ = weights.shared && !job.r_grad && !job.s_grad && !swapped;
    direct_ = (merged_ || !job.r) && across_.weight_grad_stride == 1;
    in_pairs_ = kMultipliesPairs && !swapped && down_.columns.size() > kTileRows;
  }

  void run() {
    clear_sums();
    Cursor cursor(job_.grouping, task_, task_.groups);
    RowBatch* batches = reinterpret_cast<RowBatch*>(scratch_.batches);
    Index next_matrix = job_.weights.shared ? 0 : task_.groups.begin;  // the first not yet written
    next_matrix += job_.adds_to_first;
    take_rows(cursor, batches[0]);
    for (int now = 0; batches[now].count; now ^= 1) {
      take_rows(cursor, batches[now ^ 1]);
      const Index matrix = job_.weights.shared ? 0 : batches[now].group[0];
      clear_matrices({next_matrix, matrix});
      weight_grad_ = matrix_at(matrix);
      overwrites_ = next_matrix <= matrix;
      next_matrix = matrix + 1;
      add_batch(batches[now], batches[now ^ 1]);
    }
    clear_matrices({next_matrix, job_.weights.shared ? 1 : task_.groups.end});
  }

 private:
  float* matrix_at(Index matrix) const {
    if (Pointer(job_.weight_grad).is_bfloat16()) return scratch_.part;
    return job_.weight_grad ? (job_.weight_grad + matrix * job_.outputs * job_.inputs).floats()
                            : nullptr;
  }

  // The gradient of a matrix that no row has used is zero.
  void clear_matrices(Range matrices) const {
    if (!job_.weight_grad || matrices.size() <= 0) return;
    const Index outputs = job_.outputs, inputs = job_.inputs;
    const auto clear_rows = [&](Range rows) {
      Pointer(job_.weight_grad).is_bfloat16()
          ? clear(job_.weight_grad.as<std::uint16_t>(), inputs, rows, task_.inputs)
          : clear(job_.weight_grad.floats(), inputs, rows, task_.inputs);
    };
    if (task_.outputs.size() == outputs)
      return clear_rows({matrices.begin * outputs, matrices.end * outputs});
    for (Index matrix = matrices.begin; matrix < matrices.end; ++matrix)
      clear_rows({matrix * outputs + task_.outputs.begin, matrix * outputs + task_.outputs.end});
  }

  void clear_sums() const {
    for (const Side* side : {&down_, &across_})
      for (double* sums : {side->scale_grad, side->bias_grad})
        if (sums) clear(sums, side->width, task_.groups, side->columns);
  }

  // A batch ends with its group, unless the groups are merged.
  void take_rows(Cursor& cursor, RowBatch& batch) const {
    const Index most = in_pairs_ ? RowBatch::kMost : kBlockDepth;
    Index count = 0, limit = most;
    for (Run run; count < limit && (run = cursor.take(count ? limit - count : 1)).count;) {
      if (count == 0 && !merged_) {
        const Index left = cursor.left_in_group() + 1;
        limit = std::min(left, even_block(left, most, 4));
      }
      const Pointer down = down_.rows.at<Pointer>(run, 0),
                    across = across_.rows.at<Pointer>(run, 0);
      const Index down_stride = down_.rows.row_stride, across_stride = across_.rows.row_stride;
      for (Index row = 0; row < run.count; ++row) {
        batch.group[count + row] = run.group;
        batch.down[count + row] = down + row * down_stride;
        batch.across[count + row] = across + row * across_stride;
      }
      count += run.count;
    }
    batch.count = count;
  }

  // Merged rows are scaled as they are read, and the others after the product.
  const float* scale_for(const Side& side, Index group, Range columns) const {
    return merged_ && side.scale ? side.scale + group * side.width + columns.begin : nullptr;
  }

  // Some columns of a row, as contiguous floats.
  LINSTACK_INLINE const float* read(const Side& side, Pointer row, Index group, Range columns,
                                    float* buffer) const {
    const Index stride = side.rows.column_stride;
    return contiguous(row + columns.begin * stride, stride, columns.size(),
                      scale_for(side, group, columns), buffer);
  }

  // How deep the batch is once it is packed.
  Index depth_of(const RowBatch& batch, bool packs) const {
    return kMultipliesPairs && in_pairs_ && packs ? ceil_div(batch.count, 2) : batch.count;
  }

  // Some columns of one row of the batch as it is packed. In pairs, that is made of two rows.
  LINSTACK_INLINE const float* read_to_pack(const Side& side, const Pointer* rows,
                                            const RowBatch& batch, Index k, Range columns,
                                            bool packs) const {
    if (!(kMultipliesPairs && in_pairs_ && packs))
      return read(side, rows[k], batch.group[k], columns, scratch_.row);
    const auto row = [&](Index at, float* buffer) LINSTACK_ALWAYS {
      const Index stride = side.rows.column_stride;
      return adjacent(rows[at] + columns.begin * stride, stride, columns.size(),
                      scale_for(side, batch.group[at], columns), buffer);
    };
    const Address second = 2 * k + 1 < batch.count ? row(2 * k + 1, scratch_.other_row) : nullptr;
    return interleaved(row(2 * k, scratch_.row), second, columns.size(), scratch_.row);
  }

  void add_batch(const RowBatch& batch, const RowBatch& next) {
    if (batch.count <= kShallowDepth && direct_ && weight_grad_ && !across_.bias_grad &&
        across_.columns.size() > 0)
      return add_few_rows(batch);
    if (added_sparsely(batch)) return;
    const Range down = down_.columns, across = across_.columns;
    const bool packs = down.size() > kTileRows && batch.count > 2;
    const bool copies = packs || across_.rows.column_stride != 1 ||
                        across_.rows.data.is_bfloat16() || (merged_ && across_.scale);
    const bool fits = !copies || (!packs && batch.count * kMaxColumns <= kPackedFloats);
    const Index width = even_block(across.size(), fits ? kMaxColumns : kBlockColumns, kTileColumns);
    const auto block_at = [&](Index at) { return Range{at, std::min(at + width, across.end)}; };
    const auto chunk_at = [&](Index at) {
      return Range{at, std::min(at + ColumnPanels::kColumns, down.end)};
    };

    for (Range block = block_at(across.begin); block.size() > 0; block = block_at(block.end)) {
      load_block(batch, block, packs);
      Range chunk = chunk_at(down.begin);
      do {
        load_panels(batch, chunk, block.begin == across.begin, packs);
        if (packs) {
          scratch_.lookahead.clear();
          if (chunk.end < down.end) {
            look_ahead(down_, batch.down, batch.count, chunk_at(chunk.end));
          } else {
            const bool wider = block.end < across.end;
            const RowBatch& rows = wider ? batch : next;
            look_ahead(down_, rows.down, rows.count, chunk_at(down.begin));
            look_ahead(across_, rows.across, rows.count,
                       block_at(wider ? block.end : across.begin));
          }
        }
        multiply(batch, chunk, block, packs);
        chunk = chunk_at(chunk.end);
      } while (chunk.size() > 0);
    }
  }

  // These are in sparse_tasks.h.
  const Pointer* rows_of(const Side& side, const RowBatch& batch) const;
  Factor lines_of(const Side& side, const RowBatch& batch, Line* lines) const;
  bool added_sparsely(const RowBatch& batch);
  void add_sparsely(const RowBatch& batch, Skipping skipping, const Side& left, const Side& right);
  void take(Flat product, Index group, Range chunk, Range block);
  void add_batch_to_bias_grad(const RowBatch& batch);

  // The time goes into writing the gradient, so it is written row after row.
  void add_few_rows(const RowBatch& batch) {
    const auto span_at = [](const Side& side, Index at) {
      return Range{at, std::min(at + kMaxColumns, side.columns.end)};
    };
    for (Range chunk = span_at(down_, down_.columns.begin); chunk.size() > 0;
         chunk = span_at(down_, chunk.end)) {
      for (Index k = 0; k < batch.count; ++k) {
        std::copy_n(read(down_, batch.down[k], batch.group[k], chunk, scratch_.row), chunk.size(),
                    scratch_.results[k]);
        if (down_.bias_grad) add_to_bias_grad(batch, k, chunk);
      }
      for (Range block = span_at(across_, across_.columns.begin); block.size() > 0;
           block = span_at(across_, block.end)) {
        load_block(batch, block, false);
        const Index stride = down_.weight_grad_stride;
        const ShallowRows rows{
            chunk.size(), scratch_.results[0],          1,      kMaxColumns,
            kOnes.values, sink_for(chunk.begin, block), stride, overwrites_ ? 0 : stride};
        const float* right[kShallowDepth];
        for (Index k = 0; k < batch.count; ++k)
          right[k] = static_cast<const float*>(scratch_.in_place.rows[k]);
        with_constant<kShallowDepth>(batch.count, [&](auto depth) {
          shallow_rows<decltype(depth)::value>(rows, right, block.size());
        });
      }
    }
  }

  void add_to_bias_grad(const RowBatch& batch, Index k, Range chunk) {
    const Index stride = down_.rows.column_stride;
    add_to(down_.bias_grad + batch.group[k] * down_.width + chunk.begin,
           contiguous(batch.down[k] + chunk.begin * stride, stride, chunk.size(), nullptr,
                      scratch_.row),
           chunk.size());
  }

  void look_ahead(const Side& side, const Pointer* rows, Index count, Range columns) {
    if (side.rows.column_stride != 1) return;
    for (Index k = 0; k < count; ++k)
      scratch_.lookahead.add(rows[k] + columns.begin, columns.size());
  }

  void load_block(const RowBatch& batch, Range block, bool packs) {
    const Side side = across_;
    if (packs) {
      const Packed packed{scratch_.block, depth_of(batch, true), block.size()};
      for (Index k = 0; k < packed.depth; ++k)
        pack_row(packed, k, read_to_pack(side, batch.across, batch, k, block, true));
      return;
    }
    const Index stride = round_up(block.size(), kLine);
    for (Index k = 0; k < batch.count; ++k)
      scratch_.in_place.rows[k] =
          read(side, batch.across[k], batch.group[k], block, scratch_.block + k * stride);
    scratch_.in_place.seal(batch.count, block.size());
  }

  void load_panels(const RowBatch& batch, Range chunk, bool first_block, bool packs) {
    const Side side = down_;
    ColumnPanels& panels = scratch_.panels;
    const Index depth = depth_of(batch, packs);
    for (Index k = 0; k < depth && chunk.size() > 0; ++k)
      panels.pack_row(k, read_to_pack(side, batch.down, batch, k, chunk, packs), chunk.size());
    if (across_.bias_grad)
      for (Index k = 0; k < batch.count; ++k) panels.at(k, chunk.size()) = 1;

    if (!side.bias_grad || !first_block) return;
    const bool holds_pairs = kMultipliesPairs && in_pairs_ && packs;
    double* sums = side.bias_grad + batch.group[0] * side.width + chunk.begin;
    // The panels will not do if they hold the rows scaled or rounded.
    if (merged_ || (holds_pairs && !side.rows.data.is_bfloat16())) {
      for (Index k = 0; k < batch.count; ++k) add_to_bias_grad(batch, k, chunk);
    } else if (holds_pairs) {
      panels.add_column_sums<true>(depth, chunk.size(), sums);
    } else {
      panels.add_column_sums<false>(depth, chunk.size(), sums);
    }
  }

  float* weight_grad_row(Index column, Range block) const {
    return weight_grad_ + (column - down_.first_in_weight_grad) * down_.weight_grad_stride +
           (block.begin - across_.first_in_weight_grad) * across_.weight_grad_stride;
  }

  Sink sink_for(Index column, Range block) const {
    float* target = weight_grad_row(column, block);
    return {target, kOnes.values, overwrites_ ? kZeros.values : target};
  }

  Address weight_row(Index column, Range block) const {
    return job_.weights.data + (column * down_.weight_stride + block.begin * across_.weight_stride);
  }

  // The loaded panels times the loaded block.
  void multiply(const RowBatch& batch, Range chunk, Range block, bool packed) {
    const Index group = batch.group[0], sums_at = group * across_.width + block.begin;
    const bool needs_weights = down_.scale_grad || across_.scale_grad;
    if (needs_weights) std::fill_n(scratch_.across_scale_grad, round_up(block.size(), kLanes), 0.f);
    const Index end = chunk.end + (across_.bias_grad ? 1 : 0);

    for (Index first = chunk.begin; first < end; first += kTileRows) {
      Panel panel;
      panel.count = static_cast<int>(std::min<Index>(kTileRows, end - first));
      panel.step = ColumnPanels::kStep;
      Upcoming upcoming;
      upcoming.count = 0;
      const float* packed_rows = &scratch_.panels.at(0, first - chunk.begin);
      for (int row = 0; row < panel.count; ++row) {
        const Index column = first + row;
        panel.rows[row] = packed_rows + row;
        panel.sinks[row] = overwrite(scratch_.results[row]);
        if (column == chunk.end) continue;
        if (needs_weights) upcoming.rows[upcoming.count++] = weight_row(column, block).floats();
        if (!weight_grad_) continue;
        const Sink sink = sink_for(column, block);
        upcoming.rows[upcoming.count++] = sink.target;
        if (direct_) panel.sinks[row] = sink;
      }
      const Packed right{scratch_.block, depth_of(batch, packed), block.size()};
      if (!packed) {
        sweep_in_place<float>(panel, scratch_.in_place);
      } else if (in_pairs_) {
        sweep_packed<ColumnPanels::kStep, kMultipliesPairs>(panel, right, upcoming,
                                                            scratch_.lookahead);
      } else {
        sweep_packed<ColumnPanels::kStep, false>(panel, right, upcoming, scratch_.lookahead);
      }
      for (int row = 0; row < panel.count; ++row) {
        if (first + row == chunk.end) {
          add_to(across_.bias_grad + sums_at, scratch_.results[row], block.size());
        } else if (!direct_) {
          distribute(scratch_.results[row], group, first + row, block);
        }
      }
    }
    if (across_.scale_grad)
      add_to(across_.scale_grad + sums_at, scratch_.across_scale_grad, block.size());
  }

  // Takes one row of a group's dy.T @ x to the gradients of the weights and of both scales.
  void distribute(const float* product, Index group, Index column, Range block) {
    const Index size = block.size(), down_at = group * down_.width + column;
    const Vector down_scale = splat(down_.scale ? down_.scale[down_at] : 1.f);
    const float* across_scale =
        across_.scale ? across_.scale + group * across_.width + block.begin : kOnes.values;
    const bool needs_weights = down_.scale_grad || across_.scale_grad;
    const float* weights = needs_weights
                               ? contiguous(weight_row(column, block), across_.weight_stride, size,
                                            nullptr, scratch_.row)
                               : kZeros.values;
    const bool scatters = across_.weight_grad_stride != 1;
    float* grad = weight_grad_ ? weight_grad_row(column, block) : nullptr;
    float* target = grad && !scatters ? grad : const_cast<float*>(product);
    const float* addend = target == grad && !overwrites_ ? grad : kZeros.values;
    float* across_sums = needs_weights ? scratch_.across_scale_grad : nullptr;

    Vector down_sum{};
    for_each_vector(size, [&](Index at, auto part) LINSTACK_ALWAYS {
      const Vector value = part.get(product + at), weight = part.get(weights + at);
      const Vector scaled = value * part.get(across_scale + at);
      part.put(target + at, scaled * down_scale + part.get(addend + at));
      if (!across_sums) return;
      down_sum += scaled * weight;
      store(across_sums + at, load(across_sums + at) + value * down_scale * weight);
    });
    if (down_.scale_grad) down_.scale_grad[down_at] += sum_lanes(down_sum);
    if (!grad || !scatters) return;
    for (Index at = 0; at < size; ++at) {
      float& element = grad[at * across_.weight_grad_stride];
      element = overwrites_ ? target[at] : element + target[at];
    }
  }

  const OuterProduct job_;
  const Task& task_;
  OuterScratch& scratch_;
  Side down_, across_;
  bool merged_;    // the groups share batches: their scales are applied to the rows beforehand
  bool direct_;    // the tile writes the weight gradient itself
  bool in_pairs_;  // a batch that is packed is packed in pairs
  float* weight_grad_ = nullptr;
  bool overwrites_ = true;
};
