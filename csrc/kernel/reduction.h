// One task of a Reduction. z exists only as a chunk that stays in cache: the product writes it, and
// it is either reduced into y or, for a logsumexp, turned into its gradient and multiplied twice
// more. If the job keeps z, the forward product writes it there, and the backward pass has none.

constexpr Index kChunkRows = 256, kChunkStride = kChunkColumns + kLine;
constexpr int kBundle = 4;
constexpr std::int32_t kSignBit = std::numeric_limits<std::int32_t>::min();

// Some of the task's rows, sorted by group and laid out as routed rows of their own.
struct Chunk {
  Index first_group, groups, count;
  bool continues;  // its first group began in the chunk before
  Index starts[kChunkRows + 1], order[kChunkRows];
  Index result[kChunkRows];  // the row of y
  Index x_offsets[kChunkRows], x_grad_offsets[kChunkRows], z_offsets[kChunkRows];
  Index kept_offsets[kChunkRows];
  alignas(64) float z[kChunkRows][kChunkStride];

  Grouping grouping() const { return {groups, 0, count, order, starts}; }
  Task task(Range outputs, Index inputs) const { return {{0, groups}, 0, 1, outputs, {0, inputs}}; }
};

struct ReductionScratch {
  union {
    ProductScratch product;
    OuterScratch outer;
  };
  Chunk chunk;
  alignas(64) float row[kChunkStride], column_sums[kChunkColumns];
};
static_assert(sizeof(ReductionScratch) <= kScratchBytes);

class ReductionTask {
 public:
  ReductionTask(const Reduction& job, double* bias_grad, const Task& task,
                ReductionScratch& scratch)
      : job_(job),
        bias_grad_(bias_grad),
        task_(task),
        scratch_(scratch),
        chunk_(scratch.chunk),
        results_(piece(job.grouping.total / job.terms, task.slice, task.slices)) {}

  void run() {
    const Range outputs = task_.outputs;
    const Index width = even_block(outputs.size(), kChunkColumns, kTileColumns);
    for (Index at = outputs.begin; at < outputs.end; at += width) {
      block_ = {at, std::min(at + width, outputs.end)};
      job_.dy.data ? backward() : forward();
    }
  }

 private:
  void forward() {
    for (Index n = results_.begin; n < results_.end; ++n) {
      std::fill_n(row_of(job_.y, n), block_.size(), job_.logsumexp ? -kInfinity : 0.f);
      if (job_.logsumexp) std::fill_n(row_of(job_.exp_sums, n), block_.size(), 0.f);
    }
    for_each_chunk([&](bool) {
      compute_z();
      for (Index row = 0; row < chunk_.count; ++row) reduce(z_of(row), chunk_.result[row]);
    });
    for (Index n = results_.begin; job_.logsumexp && n < results_.end; ++n) {
      float *y = row_of(job_.y, n), *sums = row_of(job_.exp_sums, n);
      for_each_vector(block_.size(), [&](Index at, auto part) {
        part.put(y + at, part.get(y + at) + log_from_one(part.get(sums + at)));
      });
    }
  }

  // For a logsumexp, y holds the largest term so far, and exp_sums the sum relative to it.
  void reduce(const float* z, Index n) const {
    float* y = row_of(job_.y, n);
    if (!job_.logsumexp)
      return for_each_vector(block_.size(), [&](Index at, auto part) {
        part.put(y + at, part.get(y + at) + part.get(z + at));
      });
    float* sums = row_of(job_.exp_sums, n);
    const auto take_in = [=](Index first, auto count, auto part) LINSTACK_ALWAYS {
      constexpr int kCount = decltype(count)::value;
      Vector ratios[kCount];
      LINSTACK_UNROLL
      for (Index v = 0, at = first; v < kCount; ++v, at += kLanes) {
        const Vector term = part.get(z + at), largest = part.get(y + at);
        const Vector gap = Vector(Integers(term - largest) | kSignBit);
        ratios[v] = term == largest ? splat(0) : gap;  // also where both are infinite
      }
      exp_of_negative(ratios);
      LINSTACK_UNROLL
      for (Index v = 0, at = first; v < kCount; ++v, at += kLanes) {
        const Vector term = part.get(z + at), largest = part.get(y + at), sum = part.get(sums + at);
        const Integers leads = term > largest;
        part.put(y + at, leads ? term : largest);
        part.put(sums + at, leads ? sum * ratios[v] + 1.f : sum + ratios[v]);
      }
    };
    for_each_bundle<kBundle>(block_.size(), take_in);
  }

  void backward() {
    for (Index group = task_.groups.begin; bias_grad_ && group < task_.groups.end; ++group)
      std::fill_n(row_of(bias_grad_, group), block_.size(), 0.);
    for_each_chunk([&](bool first) {
      if (!job_.kept) compute_z();
      for (Index row = 0; row < chunk_.count; ++row) to_gradient(row);
      if (bias_grad_) add_to_bias_grad();
      if (job_.x_grad) add_to_x_grad();
      if (job_.weight_grad) add_to_weight_grad(job_.weights.shared ? !first : chunk_.continues);
    });
  }

  const float* z_of(Index row) const {
    return job_.kept ? job_.kept + chunk_.kept_offsets[row] + block_.begin : chunk_.z[row];
  }

  void to_gradient(Index row) const {
    const Index n = chunk_.result[row];
    const float *z = z_of(row), *later = z_of(std::min(row + 3, chunk_.count - 1));
    float* const gradient = chunk_.z[row];
    const float* dy = contiguous(job_.dy.at({0, 0, n, 1}, block_.begin), job_.dy.column_stride,
                                 block_.size(), nullptr, scratch_.row);
    const float* y = row_of(job_.y, n);
    const auto weigh = [=](Index first, auto count, auto part) LINSTACK_ALWAYS {
      constexpr int kCount = decltype(count)::value;
      Vector shares[kCount];
      LINSTACK_UNROLL
      for (Index v = 0, at = first; v < kCount; ++v, at += kLanes) {
        // Where every term is -inf, each gets a gradient of zero.
        const Vector total = part.get(y + at);
        if (v * kLanes % kLine == 0) __builtin_prefetch(later + at);
        shares[v] = part.get(z + at) - (total == -kInfinity ? splat(0) : total);
      }
      exp_of_negative(shares);
      LINSTACK_UNROLL
      for (Index v = 0, at = first; v < kCount; ++v, at += kLanes)
        store(gradient + at, part.get(dy + at) * shares[v]);
    };
    for_each_bundle<kBundle>(block_.size(), weigh);
  }

  template <class Number>
  Number* row_of(Number* matrix, Index row) const {
    return matrix + row * job_.outputs + block_.begin;
  }

  // Where a group's rows for this task's results lie: among the sorted rows, or within its stack.
  Range positions(Index group) const {
    const Grouping& grouping = job_.grouping;
    if (!grouping.starts) return results_;
    const auto first_from = [&](Index n) -> Index {
      return std::lower_bound(grouping.order + grouping.starts[group],
                              grouping.order + grouping.starts[group + 1], n * job_.terms) -
             grouping.order;
    };
    return {first_from(results_.begin), first_from(results_.end)};
  }

  void append(Index group, Index position) {
    const Index* order = job_.grouping.order;
    const Index at = chunk_.count++, row = order ? order[position] : position * job_.terms + group;
    chunk_.order[at] = at;
    chunk_.result[at] = order ? row / job_.terms : position;
    chunk_.x_offsets[at] = order ? row * job_.x.row_stride
                                 : group * job_.x.segment_stride + position * job_.x.row_stride;
    chunk_.x_grad_offsets[at] = row * job_.inputs;
    chunk_.z_offsets[at] = at * kChunkStride - block_.begin;
    chunk_.kept_offsets[at] =
        (order ? position : group * job_.grouping.run + position) * job_.outputs;
  }

  // Calls body(whether it is the first) for each chunk. Every group is in one, with or without
  // rows.
  template <class Body>
  void for_each_chunk(Body body) {
    Index group = task_.groups.begin;
    Range left = positions(group);
    bool continues = false;
    for (bool first = true; group < task_.groups.end; first = false) {
      chunk_.first_group = group;
      chunk_.continues = continues;
      chunk_.groups = chunk_.count = chunk_.starts[0] = 0;
      while (group < task_.groups.end && chunk_.groups < kChunkRows) {
        // A group that needs a second chunk needs its weights packed a second time.
        const Index room = kChunkRows - chunk_.count;
        if (left.size() > room && chunk_.count > 0 && (room == 0 || !job_.weights.shared)) break;
        const Index end = left.begin + std::min(left.size(), even_block(left.size(), room, 1));
        for (; left.begin < end; ++left.begin) append(group, left.begin);
        chunk_.starts[++chunk_.groups] = chunk_.count;
        continues = left.size() > 0;
        if (continues) break;
        if (++group < task_.groups.end) left = positions(group);
      }
      body(first);
    }
  }

  Rows chunk_x() const { return {job_.x.data, 0, 0, job_.x.column_stride, chunk_.x_offsets}; }
  Rows chunk_z() const { return {chunk_.z[0], 0, 0, 1, chunk_.z_offsets}; }

  Weights chunk_weights() const {
    Weights weights = job_.weights;
    weights.data += chunk_.first_group * weights.group_stride;
    return weights;
  }

  // The backward pass must get the forward's z bit for bit: with huge logits, one rounding of a
  // term changes its share beyond recognition.
  void compute_z() {
    const Grouping& all = job_.grouping;
    Product product{};
    product.grouping = chunk_.grouping();
    product.inputs = job_.inputs;
    product.outputs = job_.outputs;
    product.x = chunk_x();
    product.y = job_.kept ? Rows{job_.kept, 0, 0, 1, chunk_.kept_offsets} : chunk_z();
    product.weights = chunk_weights();
    if (job_.bias) product.bias = job_.bias + chunk_.first_group * job_.outputs;
    product.typical_rows = job_.weights.shared ? all.total : ceil_div(all.total, all.groups);
    product_task(product, chunk_.task(block_, job_.inputs), &scratch_.product);
  }

  void add_to_x_grad() {
    Product product{};
    product.grouping = chunk_.grouping();
    product.inputs = block_.size();
    product.outputs = job_.inputs;
    product.x = {chunk_.z[0], 0, kChunkStride, 1};
    product.y = {job_.x_grad, 0, 0, 1, chunk_.x_grad_offsets};
    product.weights = chunk_weights();
    product.weights.data += block_.begin * job_.weights.output_stride;
    std::swap(product.weights.output_stride, product.weights.input_stride);
    product.adds = block_.begin > task_.outputs.begin;
    product_task(product, chunk_.task({0, job_.inputs}, block_.size()), &scratch_.product);
  }

  void add_to_weight_grad(bool adds_to_first) {
    OuterProduct outer{};
    outer.grouping = chunk_.grouping();
    outer.inputs = job_.inputs;
    outer.outputs = job_.outputs;
    outer.x = chunk_x();
    outer.dy = chunk_z();
    outer.weights = chunk_weights();
    outer.weight_grad = job_.weight_grad;
    if (!job_.weights.shared) outer.weight_grad += chunk_.first_group * job_.outputs * job_.inputs;
    outer.adds_to_first = adds_to_first;
    Task task = chunk_.task(block_, job_.inputs);
    if (job_.transposes_weight_grad) {
      outer = mirrored(outer);
      std::swap(task.outputs, task.inputs);
    }
    outer_product_task(outer, {}, task, &scratch_.outer);
  }

  void add_to_bias_grad() {
    float* sums = scratch_.column_sums;
    for (Index group = 0; group < chunk_.groups; ++group) {
      const Range rows{chunk_.starts[group], chunk_.starts[group + 1]};
      for (Index first = rows.begin; first < rows.end; first += 32) {  // short sums in float
        for_each_vector(block_.size(), [&](Index at, auto part) {
          Vector sum{};
          for (Index row = first; row < std::min(first + 32, rows.end); ++row)
            sum += part.get(chunk_.z[row] + at);
          store(sums + at, sum);
        });
        add_to(row_of(bias_grad_, chunk_.first_group + group), sums, block_.size());
      }
    }
  }

  const Reduction job_;
  double* const bias_grad_;
  const Task& task_;
  ReductionScratch& scratch_;
  Chunk& chunk_;
  const Range results_;  // this task's rows of y
  Range block_{};        // the outputs in hand
};

void reduction_task(const Reduction& job, double* bias_grad, const Task& task, void* scratch) {
  ReductionTask(job, bias_grad, task, *static_cast<ReductionScratch*>(scratch)).run();
}
