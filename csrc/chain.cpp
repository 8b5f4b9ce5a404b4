// Cuts a chain into tasks, in one of two ways:
//
// By blocks, each thread takes its own rows through all the stages, a block at a time, so that what
// lies between the stages stays in its cache. Every thread reads all the weights of its groups.
// By layers, all threads share each job in turn. That suits few rows, wide layers and many threads.
#include "chain.h"

#include <cmath>
#include <cstdlib>

#include "chain_walk.h"
#include "grid.h"
#include "pages.h"
#include "partials.h"
#include "schedule.h"

namespace linstack {
namespace {

constexpr Index kBufferFloats = kBufferBytes / kBuffers / sizeof(float);
// More rows than this would push a block out of L2, and repay packing no better.
static Index env(const char* name, Index fallback) { const char* v = getenv(name); return v ? atol(v) : fallback; }
#define kBlockRows env("LS_ROWS", 256)
constexpr double kRowStepCost = 2;   // Cycles to take a vector through a step.
constexpr double kJobCost = 4000;    // Cycles for the threads to start a job and meet after it.
constexpr double kSpillCost = 0.15;  // Cycles for a float that comes from beyond a core's cache.

// The gradients of the parameters, with a copy for each task that adds into the same one.
class ParameterSums {
 public:
  ParameterSums(const ChainCall& call, const Cuts& cuts, bool copies_weights)
      : call_(call), cuts_(cuts) {
    for (const Step& step : call.steps) {
      const bool is_weight = step.is_product();
      const Index size = (step.shared ? 1 : call.groups) * step.outputs;
      const Index copies = cuts[kRows] * (step.shared ? cuts[kGroups] : 1);
      weights_.emplace_back(is_weight ? step.gradient : nullptr, size * step.inputs,
                            copies_weights ? copies : 1);
      vectors_.emplace_back(is_weight ? nullptr : step.gradient, size, copies);
    }
  }

  float* weight(int position, const Cuts& at) const {
    return weights_[position].copy(copy_of(position, at));
  }
  double* vectors(int position, const Cuts& at) const {
    return vectors_[position].copy(copy_of(position, at));
  }

  void add_up() const {
    double work = 0;
    for (std::size_t at = 0; at < weights_.size(); ++at)
      work += weights_[at].work() + vectors_[at].work();
    const Index parts = threads_for(0.5 * work);
    run_tasks(parts, parts, [&](Index part, void*) {
      for (const auto& weight : weights_) weight.add_up(part, parts);
      for (const auto& vectors : vectors_) vectors.add_up(part, parts);
    });
  }

 private:
  Index copy_of(int position, const Cuts& at) const {
    return at[kRows] + (call_.steps[position].shared ? at[kGroups] * cuts_[kRows] : 0);
  }

  const ChainCall& call_;
  const Cuts cuts_;
  std::vector<Partials<float>> weights_;
  std::vector<Partials<double>> vectors_;
};

// What the tasks of one pass have in common. Only the backward pass has sums.
struct Pass {
  const Kernels& kernels;
  const ChainCall& call;
  Grid grid;
  const ParameterSums* sums;

  Block share(const Cuts& at) const {
    const Task task = grid.task_at(at);
    return {task.groups, piece(call.rows, task.slice, task.slices)};
  }

  void clear_vector_sums(const Cuts& at) const {
    const Range groups = share(at).groups;
    for (int position = 0; sums && position < static_cast<int>(call.steps.size()); ++position) {
      const Step& step = call.steps[position];
      if (double* vectors = sums->vectors(position, at))
        std::fill_n(vectors + step.vector_at(groups.begin),
                    (step.shared ? 1 : groups.size()) * step.outputs, 0.);
    }
  }

  void apply(RowSteps job, int first, const Cuts& at, void* scratch) const {
    double* own[kMostRowSteps] = {};
    for (int step = 0; sums && step < job.count; ++step) own[step] = sums->vectors(first + step, at);
    job.sums = own;
    kernels.row_steps(job, scratch);
  }
};

// One task, on the thread that has it.
struct ByBlocks {
  const Pass& pass;
  Cuts at;
  void* scratch;
  Block share, block;

  float* buffer(int index) const {
    return reinterpret_cast<float*>(static_cast<char*>(scratch) + kScratchBytes) +
           index * kBufferFloats;
  }

  template <class Job>
  static Task all_of(const Job& job) {
    return {{0, job.grouping.groups}, 0, 1, {0, job.outputs}, {0, job.inputs}};
  }

  void multiply(const Product& job) const { pass.kernels.product(job, all_of(job), scratch); }

  // A block with several groups has all of the task's rows of them, so only one group ever adds.
  void sum_outer(OuterProduct job, int position) const {
    const bool shared = job.weights.shared;
    job.weight_grad = pass.sums->weight(position, at) +
                      (shared ? 0 : block.groups.begin * job.outputs * job.inputs);
    job.adds_to_first = block.rows.begin > share.rows.begin ||
                        (shared && block.groups.begin > share.groups.begin);
    pass.kernels.outer_product(job, {}, all_of(job), scratch);
  }

  void apply(const RowSteps& job, int first) const { pass.apply(job, first, at, scratch); }
};

// The whole batch as one block, with each job on all threads.
struct ByLayers {
  const Pass& pass;
  Index buffer_floats;
  std::unique_ptr<float[]> buffers[kBuffers];

  float* buffer(int index) {
    if (!buffers[index]) {
      buffers[index].reset(new float[buffer_floats + 16]);
      ask_for_huge_pages(buffers[index].get(), buffer_floats);
    }
    float* start = buffers[index].get();
    return start + (0 - reinterpret_cast<std::uintptr_t>(start)) % 64 / sizeof(float);
  }

  void multiply(const Product& job) const { run(pass.kernels, job); }

  void sum_outer(OuterProduct job, int position) const {
    job.weight_grad = pass.call.steps[position].gradient;
    run(pass.kernels, job);
  }

  void apply(const RowSteps& whole, int first) const {
    const double floats = static_cast<double>(pass.call.rows) * pass.call.groups * whole.width;
    const Index threads = threads_for(floats * whole.count * kRowStepCost / pass.kernels.lanes);
    run_tasks(pass.grid.tasks(), threads, [&](Index task, void* scratch) {
      const Cuts at = pass.grid.position(task);
      RowSteps job = whole;
      job.block = pass.share(at);
      for (Rows* rows : {&job.x, &job.y, &job.dy, &job.dx})
        *rows = from(*rows, job.block.groups.begin, job.block.rows.begin);
      pass.apply(job, first, at, scratch);
    });
  }
};

// The sizes of a chain that its costs depend on.
struct Load {
  double row_cost = 0;                          // Cycles for one row, in one direction.
  double shared_weights = 0, own_weights = 0;   // Floats, for all groups and for each.
  double shared_vectors = 0, own_vectors = 0;
  double floats_between = 0;                    // For each row.
  Index widest = 1;                             // Of the rows that lie in a buffer.

  Load(const Kernels& kernels, const ChainCall& call) {
    for (const Step& step : call.steps) {
      const double floats = static_cast<double>(step.inputs) * step.outputs;
      if (step.is_product()) {
        row_cost += floats / (2 * kernels.lanes) + kRowCost;
        (step.shared ? shared_weights : own_weights) += floats;
      } else {
        row_cost += kRowStepCost * ceil_div(step.outputs, kernels.lanes);
        if (step.vectors) (step.shared ? shared_vectors : own_vectors) += step.outputs;
      }
    }
    row_cost += kSpillCost * (call.stages[0].width + call.stages.back().width);
    for (const Stage& stage : call.stages) {
      if (call.stages.size() == 1 || (stage.first == 0 && stage.count == 0)) continue;
      floats_between += stage.width;
      widest = std::max(widest, padded(stage.width));
    }
  }

  Index block_rows() const { return std::clamp<Index>(kBufferFloats / widest, 1, kBlockRows); }
};

struct Schedule {
  Grid grid;
  bool by_blocks;
};

Schedule cheapest_schedule(const ChainCall& call, const Load& load, bool is_backward) {
  const double products = is_backward ? 2 : 1, block_rows = load.block_rows();
  const auto copies_cost = [&](const Grid& grid, double shared, double own) {
    if (!is_backward) return 0.;
    return partial_cost(grid, shared, grid.tasks()) +
           partial_cost(grid, own * call.groups, grid.cuts[kRows]);
  };
  const auto rows_cost = [&](const Grid& grid) {
    const Extent task = grid.task_extent();
    return products * task.groups * task.rows * load.row_cost +
           copies_cost(grid, 2 * load.shared_vectors, 2 * load.own_vectors);
  };
  const auto blocks_cost = [&](const Grid& grid) {
    const Extent task = grid.task_extent();
    const double packed = load.own_weights * task.groups * std::ceil(task.rows / block_rows) +
                          load.shared_weights * std::ceil(task.groups * task.rows / block_rows);
    return rows_cost(grid) + products * kCopyCost * packed +
           copies_cost(grid, load.shared_weights, load.own_weights);
  };
  const Grid whole{{call.groups, call.rows, 1, 1}, {1, 6, 1, 1}, call.rows};
  const Grid grid = plan(whole, {true, true, false, false}, blocks_cost);
  const bool fits = load.widest <= kBufferFloats;
  if (fits && (grid.threads == 1 || call.stages.size() == 1) && block_rows >= 64) return {grid, true};

  const double rounds = std::max(1., static_cast<double>(grid.tasks()) / grid.threads);
  const double rows = static_cast<double>(call.rows) * call.groups;
  const double weights = load.shared_weights + load.own_weights * call.groups;
  const double by_layers =
      (rows_cost(whole) + products * (kCopyCost * weights +
                                      3 * kSpillCost * rows * load.floats_between)) / grid.threads +
      kJobCost * (products + 1) * (call.stages.size() - 1);
  const Index forced = env("LS_WAY", 0);
  if (fits && forced != 2 && (forced == 1 || rounds * blocks_cost(grid) <= by_layers)) return {grid, true};
  return {plan(whole, {true, true, false, false}, rows_cost), false};
}

// Calls go(walk) for blocks that together cover the batch.
template <class Go>
void walk_all(const Pass& pass, const Load& load, bool by_blocks, Go go) {
  const ChainCall& call = pass.call;
  if (!by_blocks) {
    if (static_cast<double>(call.rows) * call.groups * load.widest > kMostElements)
      throw std::bad_alloc();
    for (Index task = 0; task < pass.grid.tasks(); ++task)
      pass.clear_vector_sums(pass.grid.position(task));
    ByLayers worker{pass, call.rows * call.groups * load.widest, {}};
    return go(Walk(call, {{0, call.groups}, {0, call.rows}}, worker));
  }
  run_tasks(pass.grid.tasks(), pass.grid.threads, [&](Index task, void* scratch) {
    const Cuts at = pass.grid.position(task);
    ByBlocks worker{pass, at, scratch, pass.share(at), {}};
    pass.clear_vector_sums(at);
    const Range groups = worker.share.groups, rows = worker.share.rows;
    // Groups with their own weights gain nothing from sharing a block.
    const Index limit = load.block_rows();
    const Index together = load.own_weights > 0 ? std::min<Index>(limit, 48) : limit;
    const Index group_parts = ceil_div(groups.size(), std::max<Index>(together / rows.size(), 1));
    const Index row_parts = ceil_div(rows.size(), limit);
    for (Index group_part = 0; group_part < group_parts; ++group_part) {
      for (Index row_part = 0; row_part < row_parts; ++row_part) {
        const Range some_groups = piece(groups.size(), group_part, group_parts);
        const Range some_rows = piece(rows.size(), row_part, row_parts);
        worker.block = {{groups.begin + some_groups.begin, groups.begin + some_groups.end},
                        {rows.begin + some_rows.begin, rows.begin + some_rows.end}};
        go(Walk(call, worker.block, worker));
      }
    }
  });
}

Rows writable(const ChainCall& call, const Tensor& tensor, Index width) {
  const Rows rows = call.rows_of(tensor, width);
  if (tensor && rows.column_stride != 1) tensor.fail("have contiguous rows");
  ask_for_huge_pages(tensor.data, tensor.count());
  return rows;
}

bool only_shifts(const ChainCall& call, const Stage& stage) {
  const Step* first = call.steps.data() + stage.first;
  return std::all_of(first, first + stage.count,
                     [](const Step& step) { return step.kind == Kind::kShift; });
}

}  // namespace

void forward(const Kernels& kernels, const ChainCall& call, const Tensor& y) {
  keep_pages_between_steps();
  const Rows y_rows = writable(call, y, call.stages.back().width);
  for (const Stage& stage : call.stages) {
    if (!stage.kept.data) continue;
    if (&stage == &call.stages.back() && stage.count == 0)
      throw std::runtime_error("the kernel cannot keep this product");
    ask_for_huge_pages(stage.kept.data, call.rows * call.groups * stage.width);
  }
  const Load load(kernels, call);
  const auto [grid, by_blocks] = cheapest_schedule(call, load, false);
  walk_all({kernels, call, grid, nullptr}, load, by_blocks,
           [&](auto walk) { walk.forward(y_rows); });
}

void backward(const Kernels& kernels, const ChainCall& call, const Tensor& dy, const Tensor& dx) {
  const Rows dy_rows = call.rows_of(dy, call.stages.back().width);
  const Rows dx_rows = writable(call, dx, call.stages[0].width);
  const int count = static_cast<int>(call.steps.size());
  int lowest = dx ? -1 : 0;
  while (lowest >= 0 && lowest < count && !call.steps[lowest].gradient) ++lowest;
  if (lowest == count) return;
  for (const Stage& stage : call.stages) {
    const bool is_read = stage.first > 0 && lowest <= stage.first + stage.count &&
                         !(&stage == &call.stages.back() && only_shifts(call, stage));
    if (is_read && !stage.kept.data) throw std::runtime_error("expected a kept product, got None");
  }
  for (const Step& step : call.steps)
    if (step.is_product() && step.gradient)
      ask_for_huge_pages(step.gradient,
                         (step.shared ? 1 : call.groups) * step.inputs * step.outputs);

  const Load load(kernels, call);
  const auto [grid, by_blocks] = cheapest_schedule(call, load, true);
  const ParameterSums sums(call, grid.cuts, by_blocks);
  walk_all({kernels, call, grid, &sums}, load, by_blocks,
           [&](auto walk) { walk.backward(dy_rows, dx_rows, lowest); });
  sums.add_up();
}

}  // namespace linstack
