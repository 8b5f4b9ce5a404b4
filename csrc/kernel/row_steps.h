// One RowSteps job: everything between two products, strip by strip.
//
// The backward pass gets only the steps' input. It repeats the steps on each strip, notes what
// their gradients need, and walks back.

constexpr Index kStripFloats = 1024, kMostStripRows = 32;
// A float holds the sum of at most this many rows, before it is added to a double.
constexpr Index kRowsInAFloat = 256;

struct RowScratch {
  // Each sweep has a strip for its result and one for its slopes. Two more serve x and dy.
  static constexpr Index kStrips = 2 * kMostRowSteps + 2;
  alignas(64) float strips[kStrips * (kWidestRow + kLine)];
  alignas(64) float sums[kMostRowSteps * (kWidestRow + kLine)];
  Moments moments[kMostRowSteps][kMostStripRows];
};
static_assert(sizeof(RowScratch) <= kScratchBytes);

// One loop over a strip. That of a norm takes in a following scale and shift, and that of a gate
// all its steps. The numbers are positions of steps, or -1.
struct Sweep {
  bool is_gate;
  int step, scale = -1, shift = -1, relu = -1, dropout = -1, last_scale = -1;
};

template <bool kBackward>
class RowStepsTask {
 public:
  RowStepsTask(const RowSteps& job, RowScratch& scratch)
      : job_(job), scratch_(scratch), padded_(round_up(job.width, kLine)) {
    height_ = 4 * padded_ > kWidestRow
                  ? 1
                  : std::clamp<Index>(kStripFloats / padded_ / 4 * 4, 4, kMostStripRows);
    for (int at = 0; at < job.count; ++count_) {
      const auto take = [&](Kind kind) {
        return at < job.count && job.steps[at].kind == kind ? at++ : -1;
      };
      Sweep& sweep = sweeps_[count_] = {false, at};
      const bool is_norm = take(Kind::kNorm) >= 0;
      sweep.scale = take(Kind::kScale);
      sweep.shift = take(Kind::kShift);
      if (is_norm) continue;
      sweep.relu = take(Kind::kRelu);
      sweep.dropout = take(Kind::kMaskedDropout);
      sweep.last_scale = take(Kind::kScale);
      sweep.is_gate = at > sweep.step;
      at += !sweep.is_gate;
    }
  }

  void run() {
    const Block& block = job_.block;
    for (group_ = block.groups.begin; group_ < block.groups.end; ++group_) {
      for (row_ = block.rows.begin; row_ < block.rows.end;) {
        const Index end = std::min(row_ + kRowsInAFloat, block.rows.end);
        if constexpr (kBackward) clear_sums();
        for (; row_ < end; row_ += rows_) {
          rows_ = std::min(height_, end - row_);
          list_upcoming();
          if (job_.x.data) forward();
          if constexpr (kBackward) backward();
        }
        if constexpr (kBackward) flush_sums();
      }
    }
  }

 private:
  Strip own(int index) const {
    return {scratch_.strips + index * (height_ * padded_ + kLine), padded_};
  }
  Strip results_of(int sweep) const { return own(kBackward ? 2 + 2 * sweep : 0); }
  Strip slopes_of(int sweep) const { return own(3 + 2 * sweep); }

  float* sums_of(int step) const {
    return step >= 0 && job_.sums[step] ? scratch_.sums + step * (padded_ + kLine) : nullptr;
  }

  Affine affine_of(int scale, int shift) const {
    const auto vectors = [&](int at) {
      return at < 0 ? nullptr : job_.steps[at].vectors + job_.steps[at].vector_at(group_);
    };
    return {vectors(scale), vectors(shift), sums_of(scale), sums_of(shift)};
  }
  Affine affine_of(const Sweep& sweep) const { return affine_of(sweep.scale, sweep.shift); }

  Gate gate_of(const Sweep& sweep) const {
    const Step* dropout = sweep.dropout < 0 ? nullptr : job_.steps + sweep.dropout;
    return {affine_of(sweep), sweep.relu >= 0, dropout, dropout ? first_number(*dropout) : 0,
            affine_of(sweep.last_scale, -1)};
  }

  Address start_of(const Rows& rows) const {
    return from(rows, group_ - job_.block.groups.begin, row_ - job_.block.rows.begin).data;
  }

  static bool holds_floats(const Rows& rows) { return rows.data && !rows.data.is_bfloat16(); }
  Strip strip_of(const Rows& rows) const { return {start_of(rows).floats(), rows.row_stride}; }

  void round_into(const Rows& rows, Strip values) const {
    const Address start = start_of(rows);
    for (Index row = 0; row < rows_; ++row)
      round_row(start + row * rows.row_stride, values[row], job_.width);
  }

  // The strips outside the scratch that will be touched next, the most urgent one last.
  void list_upcoming() {
    upcoming_count_ = 0;
    const auto add = [&](const Rows& rows) {
      if (holds_floats(rows)) upcoming_[upcoming_count_++] = strip_of(rows);
    };
    const Block& block = job_.block;
    const bool ends_group = row_ + rows_ == block.rows.end && group_ + 1 < block.groups.end;
    if constexpr (kBackward) add(job_.dx), add(job_.y);
    add(ends_group ? from(job_.x, 1, block.rows.begin - row_) : from(job_.x, 0, rows_));
    // The first loop cannot fetch ahead what it touches itself.
    if (count_ > 1) add(kBackward ? job_.dy : job_.y);
  }

  // For one loop, which fetches one of the upcoming strips.
  Area area() {
    return {rows_, job_.width, upcoming_count_ ? upcoming_[--upcoming_count_] : own(0)};
  }

  // The strip where it lies, or else a contiguous copy in `copy`.
  Strip readable(const Rows& rows, Strip copy) const {
    if (holds_floats(rows) && (rows.column_stride == 1 || job_.width == 1)) return strip_of(rows);
    const Address start = start_of(rows);
    for (Index row = 0; row < rows_; ++row)
      contiguous(start + row * rows.row_stride, rows.column_stride, job_.width, nullptr, copy[row]);
    return copy;
  }

  // That of the strip's first row, for a dropout.
  Index first_number(const Step& step) const {
    return row_ * step.row_spacing + group_ * step.group_spacing;
  }

  bool writes_y_going_back() const {
    return kBackward && sweeps_[count_ - 1].is_gate && holds_floats(job_.y);
  }

  void forward() {
    Strip in = readable(job_.x, own(0));
    for (int at = 0; at < count_; ++at) {
      const bool is_last = at + 1 == count_;
      const Strip out = is_last && holds_floats(job_.y) ? strip_of(job_.y) : results_of(at);
      apply(at, inputs_[at] = in, out, !is_last || (job_.y.data && !writes_y_going_back()));
      in = out;
    }
    if (job_.y.data.is_bfloat16()) round_into(job_.y, in);
  }

  void apply(int at, Strip in, Strip out, bool is_result_read) {
    const Sweep& sweep = sweeps_[at];
    const Step& step = job_.steps[sweep.step];
    const Strip slopes = slopes_of(at);
    const float option = static_cast<float>(step.number);
    if (sweep.is_gate) {
      if (is_result_read) gate_forward(area(), out, in, gate_of(sweep));
      return;
    }
    switch (step.kind) {
      case Kind::kNorm:
        find_moments(area(), scratch_.moments[at], in, option);
        if (is_result_read) norm_forward(area(), out, in, scratch_.moments[at], affine_of(sweep));
        return;
      case Kind::kSeededDropout:
        return drop_by_seed<kBackward>(area(), out, slopes, in, step, first_number(step));
      case Kind::kLeakyRelu:
        return activate<Kind::kLeakyRelu, kBackward>(area(), out, slopes, in, option);
      case Kind::kElu:
        return activate<Kind::kElu, kBackward>(area(), out, slopes, in, option);
      case Kind::kGelu:
        return activate<Kind::kGelu, kBackward>(area(), out, slopes, in, option);
      case Kind::kTanhGelu:
        return activate<Kind::kTanhGelu, kBackward>(area(), out, slopes, in, option);
      case Kind::kSilu:
        return activate<Kind::kSilu, kBackward>(area(), out, slopes, in, option);
      case Kind::kMish:
        return activate<Kind::kMish, kBackward>(area(), out, slopes, in, option);
      case Kind::kTanh:
        return activate<Kind::kTanh, kBackward>(area(), out, slopes, in, option);
      default:
        return ramp(area(), out, in, step.vectors + 4 * step.vector_at(group_));
    }
  }

  void backward() {
    Strip gradient = readable(job_.dy, own(1));
    for (int at = count_ - 1; at >= 0; --at) {
      const Sweep& sweep = sweeps_[at];
      const Strip out = at == 0 && holds_floats(job_.dx) ? strip_of(job_.dx) : own(1);
      if (sweep.is_gate) {
        const Strip y = at + 1 == count_ && writes_y_going_back() ? strip_of(job_.y) : Strip{};
        gate_backward(area(), out, gradient, inputs_[at], y, gate_of(sweep));
      } else if (job_.steps[sweep.step].kind == Kind::kNorm) {
        norm_backward(area(), out, gradient, inputs_[at], scratch_.moments[at], affine_of(sweep));
      } else {
        multiply_strips(area(), out, gradient, slopes_of(at));
      }
      gradient = out;
    }
    if (job_.dx.data.is_bfloat16()) round_into(job_.dx, gradient);
  }

  void clear_sums() const {
    for (int at = 0; at < job_.count; ++at)
      if (float* sums = sums_of(at)) std::fill_n(sums, padded_, 0.f);
  }

  void flush_sums() const {
    for (int at = 0; at < job_.count; ++at)
      if (const float* sums = sums_of(at))
        add_to(job_.sums[at] + job_.steps[at].vector_at(group_), sums, job_.width);
  }

  const RowSteps job_;
  RowScratch& scratch_;
  const Index padded_;
  Index height_;
  Sweep sweeps_[kMostRowSteps];
  int count_ = 0;
  Index group_ = 0, row_ = 0, rows_ = 0;  // The current strip.
  Strip upcoming_[4];
  int upcoming_count_ = 0;
  Strip inputs_[kMostRowSteps] = {};
};

void row_steps_task(const RowSteps& job, void* scratch) {
  RowScratch& own = *static_cast<RowScratch*>(scratch);
  job.dy.data ? RowStepsTask<true>(job, own).run() : RowStepsTask<false>(job, own).run();
}
