// What the kernels compute, as plain data. Nothing here knows Python or an instruction set.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "address.h"

namespace linstack {

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// Cuts `size` items into `parts` near-equal pieces, at multiples of `granule`, and returns one.
inline Range piece(Index size, Index part, Index parts, Index granule = 1) {
  if (parts == 1) return {0, size};
  const Index units = ceil_div(size, granule);
  return {std::min(size, units * part / parts * granule),
          std::min(size, units * (part + 1) / parts * granule)};
}

// Evenly spaced rows of one group.
struct Run {
  Index group, segment, first, count;
};

// Which rows belong to which group. The rows lie in segments of `run` rows, and segment j belongs
// to group j % groups; there are at most 2 * groups segments, and the last may be short.
// Routed rows are listed instead: group g has rows order[starts[g]] to order[starts[g + 1] - 1].
// If they also have a `run`, that lists whole segments. Group `groups` has the rows to ignore.
struct Grouping {
  Index groups, run, total;
  const Index* order;
  const Index* starts;
  Index empty_groups = 0, most_rows = 0;  // These are counted only for routed rows.

  // The mean is over the groups that have any rows.
  Index mean_rows() const { return ceil_div(total, std::max<Index>(groups - empty_groups, 1)); }

  Index count(Index group) const {
    if (starts) return (starts[group + 1] - starts[group]) * std::max<Index>(run, 1);
    return segment_size(group) + segment_size(group + groups);
  }

  // `group`, or the next one that has routed rows. Past the last of those, it is `groups`.
  Index first_with_rows(Index group) const {
    if (!starts || group == groups || starts[group + 1] > starts[group]) return group;
    return std::upper_bound(starts + group, starts + groups + 1, starts[group]) - starts - 1;
  }

  Index segment_size(Index segment) const {
    return std::clamp<Index>(total - segment * run, 0, run);
  }

  // The run that starts at a group's row `position` and has at most `limit` rows.
  Run run_at(Index group, Index position, Index limit) const {
    if (starts && !run) return {group, 0, order[starts[group] + position], 1};
    if (starts) {
      const Index first = position % run;
      return {group, order[starts[group] + position / run], first, std::min(limit, run - first)};
    }
    if (position < run) return {group, group, position, std::min(limit, run - position)};
    return {group, group + groups, position - run, limit};
  }
};

// A matrix whose rows a Grouping divides.
struct Rows {
  Address data;
  Index segment_stride, row_stride, column_stride;
  const Index* offsets = nullptr;  // If set, it says where each routed row lies.
  bool is_gradient = false;        // Only a gradient may be multiplied by tables of sums.

  template <class Pointer = Address>
  Pointer at(const Run& run, Index column) const {
    if (offsets) return Pointer(data) + (offsets[run.first] + column * column_stride);
    return Pointer(data) +
           (run.segment * segment_stride + run.first * row_stride + column * column_stride);
  }
};

// A matrix for each group, or one that all share.
struct Weights {
  Address data;
  Index group_stride, output_stride, input_stride;
  bool shared;
};

// z[g] = (x[g] * input_scale[g]) @ weights[g].T
// y[g] = z[g] * output_scale[g] + bias[g]
// column_sums[g] = the sum over the group's rows of z[g] * against[g]
// The scales, the bias and `column_sums` are contiguous, a row for each group. Whatever is null is
// left out. A bfloat16 y is rounded once, so nothing may add into it.
struct Product {
  Grouping grouping;
  Index inputs, outputs;
  Rows x, y, against;
  Weights weights;
  const float *input_scale, *output_scale, *bias;
  float* column_sums;
  bool summed;  // All groups add into the same rows of y.
  bool adds;    // y already holds a partial sum.
  // If set, this number of rows chooses the method, and not the task's. The result is then the same
  // to the last bit however the job is cut.
  Index typical_rows;
};

// With p[g] = dy[g].T @ x[g]:
// weight_grad = p[g] * outer(s[g], r[g]), summed over the groups if they share the weights
// r_grad[g] = s[g] @ (p[g] * weights)      s_grad[g] = (p[g] * weights) @ r[g]
// bias_grad[g] = the sum of the rows of dy[g]
// r and s come together, and only with shared weights. The results are contiguous.
struct OuterProduct {
  Grouping grouping;
  Index inputs, outputs;
  Rows x, dy;
  Weights weights;
  const float *r, *s;
  Address weight_grad;  // If it is bfloat16, a task must have all the rows of its groups.
  Address r_grad, s_grad, bias_grad;
  bool adds_to_first;  // The first matrix of weight_grad already holds a partial sum.
};

// The same job on the transpose of its weights.
template <class Job>
Job transposed(Job job) {
  std::swap(job.inputs, job.outputs);
  std::swap(job.weights.input_stride, job.weights.output_stride);
  return job;
}

// The job that gives the transpose of the weight's gradient, x.T @ dy. It must have no scales.
inline OuterProduct mirrored(OuterProduct job) {
  std::swap(job.x, job.dy);
  return transposed(job);
}

// Where a task leaves the small gradients. They are sums over all rows: in double, their error does
// not grow with the batch.
struct OuterSums {
  double *r_grad, *s_grad, *bias_grad;
};

// With z[g] = x[g] @ weights[g].T + bias[g], row n of y is the sum or the logsumexp of `terms` rows
// of z: row n of each group, or the routed rows from n * terms on. Given dy, the gradients of a
// logsumexp are computed instead, from its y. All but x, the weights and dy is contiguous.
struct Reduction {
  Grouping grouping;
  Index inputs, outputs, terms;
  bool logsumexp;
  Rows x, dy;
  Weights weights;
  const float* bias;
  float *y, *exp_sums;  // The forward logsumexp works in the second, which is as large as y.
  float* kept;  // If set, it holds z from the forward pass to the backward, sorted by group.
  Address x_grad, weight_grad, bias_grad;  // A task gets the first two as floats.
  bool transposes_weight_grad;             // Each of its matrices is then (inputs, outputs).
};

constexpr Index kChunkColumns = 256;  // A task holds this many columns of z at a time.

// One thread's share of a job: some groups, one slice of the rows of each, and some columns.
struct Task {
  Range groups;
  Index slice, slices;
  Range outputs, inputs;
};

// Walks a task's rows, group after group.
class Cursor {
 public:
  Cursor(const Grouping& grouping, const Task& task, Range groups)
      : grouping_(&grouping), task_(&task), group_(groups.begin - 1), end_(groups.end) {}

  // Returns at most `limit` rows. At the end, the run that it returns is empty.
  Run take(Index limit) {
    if ((limit = std::min(limit, allowance_)) == 0) return {};
    while (left_.size() == 0) {
      if (group_ + 1 >= end_) return {};
      group_ = grouping_->first_with_rows(group_ + 1);
      if (group_ >= end_) return {};
      left_ = piece(grouping_->count(group_), task_->slice, task_->slices);
    }
    const Run run = grouping_->run_at(group_, left_.begin, std::min(limit, left_.size()));
    left_.begin += run.count;
    allowance_ -= run.count;
    return run;
  }

  // A copy that ends after this many rows. This cursor skips them.
  Cursor split_off(Index rows) {
    Cursor part = *this;
    part.allowance_ = rows;
    for (Run run; rows > 0 && (run = take(rows)).count;) rows -= run.count;
    return part;
  }

  Index left_in_group() const { return left_.size(); }

 private:
  const Grouping* grouping_;
  const Task* task_;
  Index group_, end_;
  Range left_{0, 0};
  Index allowance_ = INT64_MAX;
};

// A thread's memory is the kernels' scratch, and then the buffers between the stages of a chain.
constexpr std::size_t kScratchBytes = 6 << 18, kBufferBytes = 3 << 19;

struct RowSteps;

// The state of an mt19937 generator: a block of words, of which some have been handed out.
struct Twister {
  static constexpr Index kWords = 624;
  std::uint32_t words[kWords];
  Index used;
};

// A mask has a bit for each value that stays, and then this many bytes that may be read or written.
constexpr Index kMaskPadding = 4;

// An optimizer's step on some contiguous values of one member. Whatever it does not keep is null.
struct Update {
  enum class Rule { kAdamW, kSgd } rule;
  Index count;
  float *values, *mean, *mean_square;
  const float* gradient;
  // In AdamW, the rate and `root_correction` take in the corrections for the first steps, and
  // `decay` is the factor that the values keep. SGD's momentum is `beta1`.
  float rate, decay, beta1, one_less_beta1, beta2, one_less_beta2, root_correction, eps;
};

// How many blocks this process has multiplied by lists and by tables. No result shows that.
inline std::atomic<Index> blocks_by_lists{0}, blocks_by_tables{0};

// The kernels of one instruction set. `scratch` is kScratchBytes on a 64-byte boundary.
struct Kernels {
  const char* name;
  Index lanes, tile_columns, block_columns;
  void (*product)(const Product&, const Task&, void* scratch);
  void (*outer_product)(const OuterProduct&, const OuterSums&, const Task&, void* scratch);
  void (*reduction)(const Reduction&, double* bias_grad, const Task&, void* scratch);
  void (*row_steps)(const RowSteps&, void* scratch);
  void (*draw_mask)(Twister&, Range values, std::uint64_t limit, std::uint8_t* bits);
  void (*drop)(Address y, Address x, Range values, const std::uint8_t* bits, float factor);
  void (*update)(const Update&);
};

}  // namespace linstack
