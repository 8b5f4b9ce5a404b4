// Ways of cutting a job into tasks, and the search for the cheapest.
#pragma once

#include <array>
#include <limits>

#include "problem.h"
#include "threads.h"

namespace linstack {

// Rough costs in cycles. They only have to rank ways of cutting one job.
constexpr double kTaskCost = 600;     // to start a task
constexpr double kCopyCost = 0.5;     // to read a float from memory and pack it
constexpr double kRowCost = 8;        // to find a row
constexpr double kPartialCost = 1.5;  // to write a float of a partial sum and add it in later
// The extra copies of a result may take this many floats, or this many for each thread if that is
// more. Without the second, a job with a large result would have too few tasks for many threads.
constexpr double kPartialFloats = 8 << 20, kPartialFloatsAThread = 1 << 20;

enum Axis { kGroups, kRows, kOutputs, kInputs, kAxes };
using Cuts = std::array<Index, kAxes>;

// The size of a job, or of its average task.
struct Extent {
  double groups, rows, outputs, inputs;  // rows of each group
};

struct Grid {
  Cuts sizes, granules;
  Index most_rows;  // of any group, where sizes[kRows] is their mean
  Cuts cuts{1, 1, 1, 1};
  Index threads = 1;

  Index tasks() const { return cuts[kGroups] * cuts[kRows] * cuts[kOutputs] * cuts[kInputs]; }

  Extent task_extent() const {
    const auto share = [&](Axis axis) { return static_cast<double>(sizes[axis]) / cuts[axis]; };
    return {share(kGroups), share(kRows), share(kOutputs), share(kInputs)};
  }

  // A grid whose average task is as large as the task with the largest group is in this one.
  Grid at_its_heaviest() const {
    Grid heavy = *this;
    heavy.sizes[kRows] += (most_rows - sizes[kRows]) * cuts[kGroups] / sizes[kGroups];
    return heavy;
  }

  Index most_cuts(int axis) const {
    return ceil_div(axis == kRows ? most_rows : sizes[axis], granules[axis]);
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

// What each task pays for the extra copies of a result.
inline double partial_cost(const Grid& grid, double floats, Index copies) {
  const double extra = floats * (copies - 1);
  return extra > std::max(kPartialFloats, kPartialFloatsAThread * grid.threads)
             ? std::numeric_limits<double>::infinity()
             : kPartialCost * extra / grid.tasks();
}

// Doubles the cuts along whichever axis is cheapest, and keeps the grid that should finish first.
template <class Cost>
Grid plan(Grid grid, const std::array<bool, kAxes>& may_cut, Cost task_cost) {
  // The costs are those of the tiles. The loops for tiny groups take about a third of that.
  const Extent job = grid.task_extent();
  const bool is_tiny = job.rows * job.outputs * job.inputs <= 32;
  grid.threads = threads_for(task_cost(grid) / (is_tiny ? 3 : 1));
  if (grid.threads == 1) return grid;
  const auto duration = [&](const Grid& candidate) {
    // At the end some threads wait for the last task: for longer if the tasks do not divide evenly.
    const Index tasks = candidate.tasks();
    const bool even =
        tasks % grid.threads == 0 && candidate.sizes[kGroups] % candidate.cuts[kGroups] == 0;
    const double rounds = std::max(1., static_cast<double>(tasks) / grid.threads);
    const double mean = task_cost(candidate) + kTaskCost;
    const double heaviest = task_cost(candidate.at_its_heaviest()) + kTaskCost;
    return std::max(rounds * mean, heaviest) +
           (even && heaviest < 1.2 * mean ? 0.2 : 0.6) * heaviest;
  };
  Grid best = grid;
  double best_duration = duration(best);
  while (grid.tasks() < 16 * grid.threads) {
    Grid finer = grid;
    double finer_duration = std::numeric_limits<double>::infinity();
    for (int axis = 0; axis < kAxes; ++axis) {
      Grid candidate = grid;
      candidate.cuts[axis] = std::min(2 * grid.cuts[axis], grid.most_cuts(axis));
      if (!may_cut[axis] || candidate.cuts[axis] <= grid.cuts[axis]) continue;
      const double candidate_duration = duration(candidate);
      if (candidate_duration < finer_duration)
        finer = candidate, finer_duration = candidate_duration;
    }
    if (finer.tasks() == grid.tasks()) break;
    grid = finer;
    if (finer_duration < best_duration) best = finer, best_duration = finer_duration;
  }
  return best;
}

}  // namespace linstack
