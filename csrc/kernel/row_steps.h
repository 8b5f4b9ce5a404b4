// One RowSteps job: everything between two products, on a strip of rows that stays in L1.
//
// The backward pass gets only the steps' input. It repeats the steps on each strip, notes what
// their gradients need, and walks back.

// A few rows, each contiguous.
struct Strip {
  float* data;
  Index stride;

  float* operator[](Index row) const { return data + row * stride; }
};

constexpr Index kStripFloats = 1024, kMostStripRows = 32;
// A float holds the sum of at most this many rows, before it is added to a double.
constexpr Index kRowsInAFloat = 256;

struct RowScratch {
  // Each step has a strip for its result and one for its slopes. Two more serve x and dy.
  static constexpr Index kStrips = 2 * kMostRowSteps + 2;
  alignas(64) float strips[kStrips * (kWidestRow + kLine)];
  alignas(64) float sums[kMostRowSteps * (kWidestRow + kLine)];
  float inverse_deviations[kMostRowSteps][kMostStripRows];
};
static_assert(sizeof(RowScratch) <= kScratchBytes);

// The sum over a row of term(at, part), which must be zero in the lanes past its end.
template <class Term>
LINSTACK_INLINE float row_sum(Index width, Term term) {
  Vector sums[4] = {};
  for_each_bundle<4>(width, [&](Index at, auto count, auto part) LINSTACK_ALWAYS {
    LINSTACK_UNROLL
    for (int v = 0; v < decltype(count)::value; ++v) sums[v] += term(at + v * kLanes, part);
  });
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <bool kBackward>
class RowStepsTask {
 public:
  RowStepsTask(const RowSteps& job, RowScratch& scratch)
      : job_(job),
        scratch_(scratch),
        padded_(round_up(job.width, kLine)),
        height_(std::clamp<Index>(kStripFloats / padded_, 1, kMostStripRows)) {
    const auto is_affine = [&](int at) {
      return job.steps[at].kind == Kind::kScale || job.steps[at].kind == Kind::kShift;
    };
    // Without y, the last scales and shifts need their inputs only.
    for (evaluated_ = job.count; !job.y.data && evaluated_ > 0 && is_affine(evaluated_ - 1);)
      --evaluated_;
    for (int at = evaluated_; at < job.count; ++at)
      if (job.steps[at].kind == Kind::kScale) evaluated_ = at;
    while (first_changer_ < job.count && job.steps[first_changer_].kind == Kind::kShift)
      ++first_changer_;
  }

  void run() {
    const Block& block = job_.block;
    Index summed = 0;
    for (group_ = block.groups.begin; group_ < block.groups.end; ++group_) {
      for (row_ = block.rows.begin; row_ < block.rows.end; row_ += rows_) {
        rows_ = std::min(height_, block.rows.end - row_);
        forward();
        if constexpr (kBackward) {
          starts_sums_ = summed == 0;
          backward();
          summed += rows_;
          if (summed >= kRowsInAFloat || row_ + rows_ == block.rows.end) flush_sums(), summed = 0;
        }
      }
    }
  }

 private:
  Strip own(int index) const {
    return {scratch_.strips + index * (height_ * padded_ + kLine), padded_};
  }
  Strip results_of(int step) const { return own(kBackward ? 2 + 2 * step : 0); }
  Strip slopes_of(int step) const { return own(3 + 2 * step); }
  float* sums_of(int step) const { return scratch_.sums + step * (padded_ + kLine); }

  Strip strip_of(const Rows& rows) const {
    return {from(rows, group_ - job_.block.groups.begin, row_ - job_.block.rows.begin).data,
            rows.row_stride};
  }

  // The strip where it lies, or else a contiguous copy in `copy`.
  Strip readable(const Rows& rows, Strip copy) const {
    const Strip strip = strip_of(rows);
    if (rows.column_stride == 1 || job_.width == 1) return strip;
    for (Index row = 0; row < rows_; ++row)
      contiguous(strip[row], rows.column_stride, job_.width, nullptr, copy[row]);
    return copy;
  }

  // out = formula(in, the same place in `other`).
  template <class Formula>
  LINSTACK_INLINE void combine(Strip out, Strip in, Strip other, Formula formula) const {
    const Index width = job_.width, rows = rows_;
    for (Index row = 0; row < rows; ++row) {
      const float *first = in[row], *second = other[row];
      float* target = out[row];
      for_each_bundle<4>(width, [&](Index start, auto count, auto part) LINSTACK_ALWAYS {
        LINSTACK_UNROLL
        for (int v = 0; v < decltype(count)::value; ++v) {
 const Index at = start + v * kLanes;
          part.put(target + at, formula(part.get(first + at), part.get(second + at))); }
      });
    }
  }

  void multiply(Strip out, Strip in, Strip factors) const {
    combine(out, in, factors, [&](Vector a, Vector b) LINSTACK_ALWAYS { return a * b; });
  }

  Strip vectors_of(const Step& step) const {
    return {const_cast<float*>(step.vectors) + step.vector_at(group_), 0};
  }

  void forward() {
    if (!job_.x.data) return;
    Strip in = readable(job_.x, own(0));
    for (int at = 0; at < evaluated_; ++at) {
      const Strip out = at + 1 == job_.count && job_.y.data ? strip_of(job_.y) : results_of(at);
      inputs_[at] = in;
      apply(at, in, out);
      in = out;
    }
    inputs_[evaluated_] = in;
  }

  void apply(int at, Strip in, Strip out) {
    const Step& step = job_.steps[at];
    switch (step.kind) {
      case Kind::kScale:
        return multiply(out, in, vectors_of(step));
      case Kind::kShift:
        return combine(out, in, vectors_of(step),
                       [&](Vector x, Vector shift) LINSTACK_ALWAYS { return x + shift; });
      case Kind::kNorm:
        return normalise(at, in, out);
      case Kind::kMaskedDropout:
        return drop_by_mask(at, in, out);
      case Kind::kSeededDropout:
        return drop_by_seed(at, in, out);
      case Kind::kRelu:
        return combine(out, in, in,
                       [&](Vector x, Vector) LINSTACK_ALWAYS { return x < 0.f ? Vector{} : x; });
      case Kind::kLeakyRelu:
        return activate<Kind::kLeakyRelu>(at, in, out);
      case Kind::kElu:
        return activate<Kind::kElu>(at, in, out);
      case Kind::kGelu:
        return activate<Kind::kGelu>(at, in, out);
      case Kind::kTanhGelu:
        return activate<Kind::kTanhGelu>(at, in, out);
      case Kind::kSilu:
        return activate<Kind::kSilu>(at, in, out);
      case Kind::kMish:
        return activate<Kind::kMish>(at, in, out);
      default:
        return activate<Kind::kTanh>(at, in, out);
    }
  }

  template <Kind kKind>
  __attribute__((noinline)) void activate(int step, Strip in, Strip out) const {
    const float option = static_cast<float>(job_.steps[step].number);
    const Strip slopes = slopes_of(step);
    for (Index row = 0; row < rows_; ++row) {
      for_each_vector(job_.width, [&](Index at, auto part) LINSTACK_ALWAYS {
        const Curve curve = activation<kKind>(part.get(in[row] + at), option);
        part.put(out[row] + at, curve.value);
        if constexpr (kBackward) store(slopes[row] + at, curve.slope);
      });
    }
  }

  // As in torch, a dropped value is multiplied by zero, which keeps a NaN.
  static float survivors_factor(const Step& step) {
    return 1.f / static_cast<float>(1 - step.number);
  }

  void drop_by_mask(int at, Strip in, Strip out) const {
    const Step& step = job_.steps[at];
    const Index *strides = step.mask_strides, width = job_.width;
    const float factor = survivors_factor(step);
    const Strip factors = slopes_of(at);
    for (Index row = 0; row < rows_; ++row) {
      const std::uint8_t* mask = step.mask + (row_ + row) * strides[0] + group_ * strides[1];
      float* target = factors[row];
      const Index stride = strides[2];
      for (Index column = 0; column < width; ++column)
        target[column] = mask[column * stride] * factor;
    }
    multiply(out, in, factors);
  }

  void drop_by_seed(int step_at, Strip in, Strip out) const {
    const Step& step = job_.steps[step_at];
    const auto threshold = static_cast<std::int32_t>(step.number * 0x1p31);
    const Vector factor = splat(survivors_factor(step));
    const Strip factors = slopes_of(step_at);
    for (Index row = 0; row < rows_; ++row) {
      RowDraws draws(step.key, (row_ + row) * job_.all_groups + group_);
      for_each_vector(job_.width, [&](Index at, auto part) LINSTACK_ALWAYS {
        const Vector kept = draws.next() >= threshold ? factor : Vector{};
        part.put(out[row] + at, part.get(in[row] + at) * kept);
        if constexpr (kBackward) store(factors[row] + at, kept);
      });
    }
  }

  // Each loop covers all rows of the strip, so that their square roots and divisions overlap.
  void normalise(int step, Strip in, Strip out) const {
    const Index width = job_.width, rows = rows_;
    const float eps = static_cast<float>(job_.steps[step].number), count = width;
    float means[kMostStripRows];
    float* inverse_deviations = scratch_.inverse_deviations[step];
    for (Index row = 0; row < rows; ++row)
      means[row] = row_sum(width, [&](Index at, auto part) LINSTACK_ALWAYS {
                     return part.get(in[row] + at);
                   }) / count;
    for (Index row = 0; row < rows; ++row) {
      const Vector mean = splat(means[row]);
      const float squares = row_sum(width, [&](Index at, auto part) LINSTACK_ALWAYS {
        const Vector centred = part.only(part.get(in[row] + at) - mean);
        return centred * centred;
      });
      inverse_deviations[row] = 1.f / __builtin_sqrtf(squares / count + eps);
    }
    for (Index row = 0; row < rows; ++row) {
      const Vector mean = splat(means[row]), factor = splat(inverse_deviations[row]);
      for_each_vector(width, [&](Index at, auto part) LINSTACK_ALWAYS {
        part.put(out[row] + at, (part.get(in[row] + at) - mean) * factor);
      });
    }
  }

  void backward() {
    Strip gradient = readable(job_.dy, own(1));
    for (int at = job_.count - 1; at >= 0; --at) {
      const Step& step = job_.steps[at];
      if (step.kind == Kind::kShift) {
        if (job_.sums[at]) add_columns<false>(at, gradient);
        continue;
      }
      const Strip out = at == first_changer_ && job_.dx.data ? strip_of(job_.dx) : own(1);
      if (step.kind == Kind::kScale) {
        if (job_.sums[at]) add_columns<true>(at, gradient);
        multiply(out, gradient, vectors_of(step));
      } else if (step.kind == Kind::kNorm) {
        normalise_backward(at, gradient, out);
      } else if (step.kind == Kind::kRelu) {
        combine(out, gradient, inputs_[at],
                [&](Vector dy, Vector x) LINSTACK_ALWAYS { return x <= 0.f ? Vector{} : dy; });
      } else {
        multiply(out, gradient, slopes_of(at));
      }
      gradient = out;
    }
    if (job_.dx.data && gradient.data != strip_of(job_.dx).data)
      combine(strip_of(job_.dx), gradient, gradient,
 [&](Vector dy, Vector) LINSTACK_ALWAYS { return dy; });
  }

  // Adds up the strip's rows of `gradient`, for a scale after multiplying them by its input.
  template <bool kIsScale>
  void add_columns(int step, Strip gradient) const {
    const Strip in = kIsScale ? inputs_[step] : gradient;
    const Index rows = rows_;
    const bool starts = starts_sums_;
    float* sums = sums_of(step);
    for_each_bundle<4>(job_.width, [&](Index start, auto count, auto part) LINSTACK_ALWAYS {
      Vector sum[4] = {};
      for (Index row = 0; row < rows; ++row) {
        LINSTACK_UNROLL
        for (int v = 0; v < decltype(count)::value; ++v) {
          const Index at = start + v * kLanes;
          const Vector dy = part.get(gradient[row] + at);
          sum[v] += kIsScale ? dy * part.get(in[row] + at) : dy;
        }
      }
      LINSTACK_UNROLL
      for (int v = 0; v < decltype(count)::value; ++v) {
        float* target = sums + start + v * kLanes;
        store(target, starts ? sum[v] : sum[v] + load(target));
      }
    });
  }

  void flush_sums() const {
    for (int at = 0; at < job_.count; ++at)
      if (job_.sums[at])
        add_to(job_.sums[at] + job_.steps[at].vector_at(group_), sums_of(at), job_.width);
  }

  void normalise_backward(int step, Strip gradient, Strip out) const {
    const Index width = job_.width, rows = rows_;
    const float count = width;
    const Strip normed = inputs_[step + 1];
    float means[kMostStripRows], alignments[kMostStripRows];
    for (Index row = 0; row < rows; ++row) {
      const float *dy = gradient[row], *y = normed[row];
      const auto alone = [&](Index at, auto part) LINSTACK_ALWAYS { return part.get(dy + at); };
      const auto along = [&](Index at, auto part)
                             LINSTACK_ALWAYS { return part.get(dy + at) * part.get(y + at); };
      means[row] = row_sum(width, alone) / count;
      alignments[row] = row_sum(width, along) / count;
    }
    for (Index row = 0; row < rows; ++row) {
      const Vector mean = splat(means[row]), alignment = splat(alignments[row]);
      const Vector factor = splat(scratch_.inverse_deviations[step][row]);
      for_each_vector(width, [&](Index at, auto part) LINSTACK_ALWAYS {
        const Vector centred = part.get(gradient[row] + at) - mean;
        part.put(out[row] + at, (centred - part.get(normed[row] + at) * alignment) * factor);
      });
    }
  }

  const RowSteps job_;
  RowScratch& scratch_;
  const Index padded_, height_;
  int evaluated_;          // The forward walk stops after this many steps.
  int first_changer_ = 0;  // The first step that changes the gradient. It writes dx.
  Index group_ = 0, row_ = 0, rows_ = 0;
  bool starts_sums_ = true;
  Strip inputs_[kMostRowSteps + 1];
};

void row_steps_task(const RowSteps& job, void* scratch) {
  RowScratch& own = *static_cast<RowScratch*>(scratch);
  job.dy.data ? RowStepsTask<true>(job, own).run() : RowStepsTask<false>(job, own).run();
}
