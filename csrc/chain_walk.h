// Takes a block of rows through the stages of a chain, in either direction.
//
// A `Worker` says who does each job, and lends the memory between the stages:
//   multiply(Product), sum_outer(OuterProduct, position), apply(RowSteps, position of its first)
//   buffer(index), which has `padded(width)` floats for each row of the block
#pragma once

#include "chain_call.h"

namespace linstack {

constexpr int kBuffers = 3;

template <class Worker>
class Walk {
 public:
  Walk(const ChainCall& call, const Block& block, Worker& worker)
      : call_(call), block_(block), worker_(worker) {}

  void forward(const Rows& y) {
    Rows h = in_block(call_.x);
    int holder = 1;  // h is not in the other buffer.
    for (const Stage& stage : call_.stages) {
      const bool is_last = &stage == &call_.stages.back();
      bool is_buffered = false;
      if (stage.first > 0) {
        is_buffered = !stage.kept.data && !(is_last && stage.count == 0);
        const Rows z = is_buffered       ? buffer(holder ^= 1, stage)
                       : stage.kept.data ? in_block(stage.kept)
                                         : in_block(y);
        worker_.multiply(product(call_.steps[stage.first - 1], h, z));
        h = z;
      }
      if (stage.count == 0) continue;
      RowSteps job = row_steps(stage, h);
      h = job.y = is_last ? in_block(y) : is_buffered ? h : buffer(holder, stage);
      worker_.apply(job, stage.first);
    }
  }

  // The gradient of step `lowest` is the last that is wanted, or with -1 that of x.
  void backward(const Rows& dy, const Rows& dx, int lowest) {
    Rows gradient = in_block(dy);
    int above = -1;  // The product that this stage feeds. `gradient` is that of its result.
    for (int at = static_cast<int>(call_.stages.size()) - 1; at >= 0; --at) {
      const Stage& stage = call_.stages[at];
      const bool feeds_weight = above >= 0 && call_.steps[above].gradient;
      const bool descends = lowest < stage.first + stage.count;
      Rows above_gradient = gradient;
      above_gradient.is_gradient = true;
      if (above >= 0 && descends) {
        gradient = at == 0 && stage.count == 0 ? in_block(dx) : buffer(at % 2, stage);
        worker_.multiply(transposed(product(call_.steps[above], above_gradient, gradient)));
      }
      Rows h = in_block(at == 0 ? call_.x : stage.kept);
      if (stage.count > 0 && (descends || feeds_weight)) {
        RowSteps job = row_steps(stage, h);
        if (feeds_weight) h = job.y = buffer(2, stage);
        if (descends) job.dy = gradient;
        if (lowest < stage.first)
          gradient = job.dx = at == 0 ? in_block(dx) : buffer(at % 2, stage);
        worker_.apply(job, stage.first);
      }
      if (feeds_weight) worker_.sum_outer(outer(call_.steps[above], h, above_gradient), above);
      if (lowest >= stage.first) return;
      above = stage.first - 1;
    }
  }

 private:
  Rows in_block(const Rows& rows) const {
    return from(rows, block_.groups.begin, block_.rows.begin);
  }

  Rows buffer(int index, const Stage& stage) const {
    const Index stride = padded(stage.width);
    return {worker_.buffer(index), block_.rows.size() * stride, stride, 1};
  }

  RowSteps row_steps(const Stage& stage, const Rows& x) const {
    return {&call_.steps[stage.first], stage.count, stage.width, block_, x, {}, {}, {}, nullptr};
  }

  // Groups that share the weight count as one if their rows are evenly spaced in both operands.
  template <class Job>
  Job job_for(const Step& step, Rows Job::* second, const Rows& x, const Rows& other) const {
    const Index groups = block_.groups.size(), rows = block_.rows.size(), total = groups * rows;
    Job job{};
    job.grouping = {groups, rows, total, nullptr, nullptr};
    job.inputs = step.inputs;
    job.outputs = step.outputs;
    job.x = x;
    job.*second = other;
    job.weights = step.weights;
    job.weights.data += block_.groups.begin * step.weights.group_stride;
    const auto is_even = [&](const Rows& r) { return r.segment_stride == rows * r.row_stride; };
    if (step.shared && is_even(x) && is_even(other))
      job.grouping = {1, total, total, nullptr, nullptr};
    return job;
  }

  Product product(const Step& step, const Rows& x, const Rows& y) const {
    return job_for<Product>(step, &Product::y, x, y);
  }

  OuterProduct outer(const Step& step, const Rows& x, const Rows& dy) const {
    OuterProduct job = job_for<OuterProduct>(step, &OuterProduct::dy, x, dy);
    if (step.kind == Kind::kProduct) return job;
    std::swap(job.x, job.dy);
    return transposed(job);
  }

  const ChainCall& call_;
  const Block block_;
  Worker& worker_;
};

}  // namespace linstack
