// Jobs whose groups are so small that the other methods would spend their time getting ready.
// These loops prepare nothing.

// In a loop of a few steps, a compiler's vector code costs more to enter than it saves. An empty
// instruction that it may not move keeps the loop as it is written.
#define LINSTACK_STAY_SCALAR asm volatile("")

// Whether each group of the task is one run of evenly spaced rows.
inline bool has_equal_groups(const Grouping& grouping, const Task& task) {
  return !grouping.starts && task.slices == 1 && grouping.total == grouping.groups * grouping.run;
}

enum class TinyLoop { kNone, kScalar, kAlongOutputs, kAlongInputs };

// The fastest of the loops for groups of about `rows` rows, if it beats the other methods.
inline TinyLoop tiny_loop_for(const Product& job, Index rows) {
  // Costs in cycles. The other methods have a fixed cost for each group, and a small one for a row.
  const Index budget = (job.weights.shared ? 40 : 160) / rows + (rows <= 16 ? 12 : 0);
  const Index inputs = job.inputs, outputs = job.outputs;
  if (job.column_sums || inputs > kMaxColumns || outputs > kMaxColumns) return TinyLoop::kNone;
  TinyLoop best = TinyLoop::kNone;
  Index least = budget;
  const auto consider = [&](TinyLoop loop, Index cost) {
    if (cost < least) best = loop, least = cost;
  };
  if (inputs <= kShallowDepth) consider(TinyLoop::kScalar, outputs * (inputs + 2));
  if (job.weights.output_stride == 1)
    consider(TinyLoop::kAlongOutputs, ceil_div(outputs, kLanes) * (2 * inputs + 6));
  if (job.weights.input_stride == 1 && job.x.column_stride == 1)
    consider(TinyLoop::kAlongInputs, outputs * (2 * ceil_div(inputs, kLanes) + 4));
  return best;
}

// The scalar loop has a form for each number of `Inputs`.
template <TinyLoop Loop, int Inputs>
LINSTACK_INLINE void tiny_row(const Product& job, const float* x, const float* scale,
                              const float* weights, Index outputs, const Sink& sink) {
  const Index inputs = Inputs ? Inputs : job.inputs, x_stride = job.x.column_stride;
  const Index input_stride = job.weights.input_stride, output_stride = job.weights.output_stride;
  if constexpr (Loop == TinyLoop::kAlongOutputs) {
    for_each_vector(outputs, [&](Index at, auto part) LINSTACK_ALWAYS {
      Vector sum{};
      for (Index k = 0; k < inputs; ++k)
        sum += x[k * x_stride] * scale[k] * part.get(weights + k * input_stride + at);
      sink.put(at, sum, part);
    });
  } else {
    for (Index output = 0; output < outputs; ++output, weights += output_stride) {
      LINSTACK_STAY_SCALAR;
      float sum = 0;
      if constexpr (Loop == TinyLoop::kAlongInputs) {
        Vector sums{};
        for_each_vector(inputs, [&](Index k, auto part) LINSTACK_ALWAYS {
          sums += part.get(x + k) * part.get(scale + k) * part.get(weights + k);
        });
        sum = sum_lanes(sums);
      } else {
        LINSTACK_UNROLL
        for (Index k = 0; k < Inputs; ++k)
          sum += x[k * x_stride] * scale[k] * weights[k * input_stride];
      }
      sink.target[output] = sum * sink.scale[output] + sink.addend[output];
    }
  }
}

template <TinyLoop Loop, int Inputs = 0>
__attribute__((noinline)) void tiny_groups(const Product job, const Task task) {
  const Index first = task.outputs.begin, outputs = task.outputs.size();
  const auto multiply = [&](const Run& run) LINSTACK_ALWAYS {
    const Index group = run.group, at = group * job.outputs + first;
    const float* weights =
        job.weights.data + group * job.weights.group_stride + first * job.weights.output_stride;
    const float* scale = job.input_scale ? job.input_scale + group * job.inputs : kOnes.values;
    const float* output_scale = job.output_scale ? job.output_scale + at : kOnes.values;
    const float* bias = job.bias ? job.bias + at : kZeros.values;
    const bool adds = job.adds || (job.summed && group > 0);
    const float* x = job.x.at(run, 0);
    float* y = job.y.at(run, first);
    for (Index row = 0; row < run.count; ++row, x += job.x.row_stride, y += job.y.row_stride)
      tiny_row<Loop, Inputs>(job, x, scale, weights, outputs, {y, output_scale, adds ? y : bias});
  };
  if (has_equal_groups(job.grouping, task)) {
    for (Index group = task.groups.begin; group < task.groups.end; ++group)
      multiply({group, group, 0, job.grouping.run});
  } else {
    Cursor cursor(job.grouping, task, task.groups);
    for (Run run; (run = cursor.take(job.grouping.total)).count;) multiply(run);
  }
}

// Runs the task and returns true, unless another method is better.
inline bool ran_as_tiny(const Product& job, const Task& task) {
  const Index rows = job.typical_rows ? job.typical_rows : job.grouping.mean_rows();
  switch (job.inputs ? tiny_loop_for(job, std::max<Index>(rows, 1)) : TinyLoop::kNone) {
    case TinyLoop::kScalar:
      with_constant<kShallowDepth>(job.inputs, [&](auto inputs) {
        tiny_groups<TinyLoop::kScalar, decltype(inputs)::value>(job, task);
      });
      return true;
    case TinyLoop::kAlongOutputs:
      tiny_groups<TinyLoop::kAlongOutputs>(job, task);
      return true;
    case TinyLoop::kAlongInputs:
      tiny_groups<TinyLoop::kAlongInputs>(job, task);
      return true;
    default:
      return false;
  }
}

// `Rows` is the number of rows of each group, or 0 if that is known only as the task runs.
template <bool HasScales, int Rows>
__attribute__((noinline)) void tiny_outer_products(const OuterProduct job, const OuterSums sums,
                                                   const Task task) {
  const Index rows = Rows ? Rows : job.grouping.run, inputs = job.inputs, outputs = job.outputs;
  const Weights weights = job.weights;
  if (weights.shared && job.weight_grad) clear(job.weight_grad, inputs, task.outputs, task.inputs);
  if (sums.r_grad) clear(sums.r_grad, inputs, task.groups, task.inputs);
  for (Index group = task.groups.begin; group < task.groups.end; ++group) {
    const float* x = job.x.data + group * job.x.segment_stride;
    const Index matrix = weights.shared ? 0 : group;
    for (Index output = task.outputs.begin; output < task.outputs.end; ++output) {
      const float* dy = job.dy.data + group * job.dy.segment_stride + output * job.dy.column_stride;
      const Index at = group * outputs + output;
      float bias_grad = 0, s_grad = 0;
      for (Index row = 0; row < rows; ++row) {
        LINSTACK_STAY_SCALAR;
        bias_grad += dy[row * job.dy.row_stride];
      }
      for (Index input = task.inputs.begin; input < task.inputs.end; ++input) {
        float sum = 0;
        for (Index row = 0; row < rows; ++row) {
          LINSTACK_STAY_SCALAR;
          sum +=
              dy[row * job.dy.row_stride] * x[row * job.x.row_stride + input * job.x.column_stride];
        }
        if constexpr (HasScales) {
          const float r = job.r[group * inputs + input], s = job.s[at];
          const float term =
              sum * weights.data[output * weights.output_stride + input * weights.input_stride];
          if (sums.r_grad) sums.r_grad[group * inputs + input] += term * s;
          s_grad += term * r;
          sum *= r * s;
        }
        if (!job.weight_grad) continue;
        float& gradient = job.weight_grad[(matrix * outputs + output) * inputs + input];
        gradient = HasScales ? gradient + sum : sum;
      }
      if (sums.bias_grad) sums.bias_grad[at] = bias_grad;
      if (sums.s_grad) sums.s_grad[at] = s_grad;
    }
  }
}

// Runs the task and returns true, unless the tiles are better.
inline bool ran_as_tiny(const OuterProduct& job, const OuterSums& sums, const Task& task) {
  constexpr Index kCyclesToStartAGroup = 200;
  const bool has_scales = job.r;
  const Index rows = job.grouping.run;
  const double cycles = 1. * job.outputs * (job.inputs + 2) * (rows + (has_scales ? 3 : 1));
  // With a shared weight and no scales, the tiles take many groups at once.
  if (!has_equal_groups(job.grouping, task) || rows == 0 || job.weights.shared != has_scales ||
      cycles > kCyclesToStartAGroup)
    return false;
  if (has_scales) {
    (rows == 1 ? tiny_outer_products<true, 1> : tiny_outer_products<true, 0>)(job, sums, task);
  } else {
    (rows == 1 ? tiny_outer_products<false, 1> : tiny_outer_products<false, 0>)(job, sums, task);
  }
  return true;
}
