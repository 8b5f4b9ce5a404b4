#include "schedule.h"

#include <array>
#include <cmath>
#include <limits>
#include <memory>

#include "threads.h"

namespace linstack {
namespace {

// Rough costs in cycles. They only have to rank ways of cutting one job.
constexpr double kCopyCost = 0.5;     // to read a float from memory and pack it
constexpr double kRowCost = 8;        // to find a row
constexpr double kTaskCost = 600;     // to start a task
constexpr double kPartialCost = 1.5;  // to write a float of a partial sum and add it in later
constexpr double kPartialFloats = 8 << 20;  // the most that partial weight gradients may take

enum Axis { kGroups, kRows, kOutputs, kInputs, kAxes };
using Cuts = std::array<Index, kAxes>;

// The size of a job, or of its average task.
struct Extent {
  double groups, rows, outputs, inputs;  // rows of each group
};

struct Grid {
  Cuts sizes, granules;
  Cuts cuts{1, 1, 1, 1};
  Index threads = 1;

  Index tasks() const { return cuts[kGroups] * cuts[kRows] * cuts[kOutputs] * cuts[kInputs]; }

  Extent task_extent() const {
    const auto share = [&](Axis axis) { return static_cast<double>(sizes[axis]) / cuts[axis]; };
    return {share(kGroups), share(kRows), share(kOutputs), share(kInputs)};
  }

  Cuts position(Index task) const {
    Cuts at;
    for (int axis = kAxes - 1; axis >= 0; task /= cuts[axis--]) at[axis] = task % cuts[axis];
    return at;
  }

  Task task_at(const Cuts& at) const {
    const auto range = [&](Axis axis) {
      return piece(sizes[axis], at[axis], cuts[axis], granules[axis]);
    };
    return {range(kGroups), at[kRows], cuts[kRows], range(kOutputs), range(kInputs)};
  }
};

// Doubles the cuts along whichever axis is cheapest, and keeps the grid that should finish first.
template <class Cost>
Grid plan(Grid grid, const std::array<bool, kAxes>& may_cut, Cost task_cost) {
  grid.threads = threads_for(task_cost(grid));
  if (grid.threads == 1) return grid;
  const auto duration = [&](const Grid& candidate) {
    // At the end some threads wait for the last task: for longer if the tasks do not divide evenly.
    const Index tasks = candidate.tasks();
    const bool even = tasks % grid.threads == 0 && candidate.sizes[kGroups] % candidate.cuts[kGroups] == 0;
    const double rounds = std::max(1., static_cast<double>(tasks) / grid.threads);
    return (rounds + (even ? 0.2 : 0.6)) * (task_cost(candidate) + kTaskCost);
  };
  Grid best = grid;
  double best_duration = duration(best);
  while (grid.tasks() < 16 * grid.threads) {
    Grid finer = grid;
    double finer_duration = std::numeric_limits<double>::infinity();
    for (int axis = 0; axis < kAxes; ++axis) {
      Grid candidate = grid;
      candidate.cuts[axis] =
          std::min(2 * grid.cuts[axis], ceil_div(grid.sizes[axis], grid.granules[axis]));
      if (!may_cut[axis] || candidate.cuts[axis] <= grid.cuts[axis]) continue;
      const double candidate_duration = duration(candidate);
      if (candidate_duration < finer_duration) finer = candidate, finer_duration = candidate_duration;
    }
    if (finer.tasks() == grid.tasks()) break;
    grid = finer;
    if (finer_duration < best_duration) best = finer, best_duration = finer_duration;
  }
  return best;
}

template <class Job>
Grid whole(const Job& job, Cuts granules) {
  const Grouping& grouping = job.grouping;
  return {{grouping.groups, ceil_div(grouping.total, grouping.groups), job.outputs, job.inputs},
          granules};
}

double multiply_cost(const Kernels& kernels, const Extent& task) {
  return task.groups * task.rows * (task.outputs * task.inputs / (2 * kernels.lanes) + kRowCost);
}

// Copies of one result, for tasks that would otherwise add into the same memory.
template <class Sum>
class Partials {
 public:
  // With floats, the result itself serves as the first copy.
  static constexpr Index kInResult = std::is_same_v<Sum, float>;

  Partials(float* result, Index size, Index copies)
      : result_(result), size_(result ? size : 0), extra_(copies - kInResult) {
    if (size_ * extra_ > 0) data_.reset(new Sum[size_ * extra_]);
  }

  Sum* copy(Index index) const {
    if (size_ == 0) return nullptr;
    if constexpr (kInResult) {
      if (index == 0) return result_;
    }
    return data_.get() + (index - kInResult) * size_;
  }

  Index work() const { return size_ * extra_; }

  void add_up(Index part, Index parts) const {
    if (work() == 0) return;
    const Range range = piece(size_, part, parts, 16);
    Sum* total = copy(0);
    for (Index index = 1; index < extra_ + kInResult; ++index) {
      const Sum* partial = copy(index);
      for (Index at = range.begin; at < range.end; ++at) total[at] += partial[at];
    }
    if constexpr (!kInResult)
      for (Index at = range.begin; at < range.end; ++at) result_[at] = static_cast<float>(total[at]);
  }

 private:
  float* result_;
  Index size_, extra_;
  std::unique_ptr<Sum[]> data_;
};

}  // namespace

void run(const Kernels& kernels, const Product& job) {
  if (job.outputs == 0) return;
  const auto cost = [&](const Grid& grid) {
    const Extent task = grid.task_extent();
    const double matrices = job.weights.shared ? 1 : task.groups;
    const double passes = std::ceil(task.outputs / kernels.block_columns);
    const double floats = matrices * task.outputs * task.inputs +
                          task.groups * task.rows * (task.inputs * passes + task.outputs);
    return multiply_cost(kernels, task) + kCopyCost * floats;
  };
  // Tasks never add into the same memory here: the axes that are summed stay whole.
  const Grid grid = plan(whole(job, {1, 12, kernels.tile_columns, 1}),
                         {!job.summed, !job.folded, true, false}, cost);
  run_tasks(grid.tasks(), grid.threads, [&](Index task, void* scratch) {
    kernels.product(job, grid.task_at(grid.position(task)), scratch);
  });
}

void run(const Kernels& kernels, const OuterProduct<float>& job) {
  const Index groups = job.grouping.groups;
  if (job.outputs == 0) {
    if (job.r_grad) std::fill_n(job.r_grad, groups * job.inputs, 0.f);
    return;
  }
  const bool shared = job.weights.shared, only_bias = !job.weight_grad && !job.r_grad && !job.s_grad;
  const Index weight_size = (shared ? 1 : groups) * job.outputs * job.inputs;
  const auto weight_copies = [&](const Cuts& cuts) {
    return cuts[kRows] * (shared ? cuts[kGroups] : 1);
  };
  const auto cost = [&](const Grid& grid) {
    Extent task = grid.task_extent();
    if (only_bias) task.inputs = 1;
    const double copies = job.weight_grad ? weight_copies(grid.cuts) : 1;
    if ((copies - 1) * weight_size > kPartialFloats) return std::numeric_limits<double>::infinity();
    const double passes = std::ceil(task.inputs / kernels.block_columns);
    const double floats = task.groups * task.rows * (task.outputs * passes + task.inputs);
    const double results = (shared ? 1 : task.groups) * task.outputs * task.inputs;
    return multiply_cost(kernels, task) + kCopyCost * (floats + results) +
           kPartialCost * results * (copies - 1) / copies;
  };
  const Grid grid =
      plan(whole(job, {1, 64, 48, kernels.tile_columns}), {true, true, true, !only_bias}, cost);

  const Cuts& cuts = grid.cuts;
  const Partials<float> weight(job.weight_grad, weight_size, weight_copies(cuts));
  const Partials<double> r(job.r_grad, groups * job.inputs, cuts[kRows] * cuts[kOutputs]);
  const Partials<double> s(job.s_grad, groups * job.outputs, cuts[kRows] * cuts[kInputs]);
  const Partials<double> bias(job.bias_grad, groups * job.outputs, cuts[kRows]);
  run_tasks(grid.tasks(), grid.threads, [&](Index task, void* scratch) {
    const Cuts at = grid.position(task);
    const OuterProduct<double> share{
        job.grouping,
        job.inputs,
        job.outputs,
        job.x,
        job.dy,
        job.weights,
        job.r,
        job.s,
        weight.copy(at[kRows] + (shared ? at[kGroups] * cuts[kRows] : 0)),
        r.copy(at[kRows] * cuts[kOutputs] + at[kOutputs]),
        s.copy(at[kRows] * cuts[kInputs] + at[kInputs]),
        at[kInputs] == 0 ? bias.copy(at[kRows]) : nullptr};
    kernels.outer_product(share, grid.task_at(at), scratch);
  });

  const Index parts = threads_for(kCopyCost * (weight.work() + r.work() + s.work() + bias.work()));
  run_tasks(parts, parts, [&](Index part, void*) {
    weight.add_up(part, parts);
    for (const Partials<double>* sums : {&r, &s, &bias}) sums->add_up(part, parts);
  });
}

}  // namespace linstack
