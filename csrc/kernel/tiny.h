// Jobs whose groups are so small that the other methods would spend their time getting ready.
// These loops prepare nothing.

// In a loop of a few steps, a compiler's vector code costs more to enter than it saves. An empty
// instruction that it may not move keeps the loop as it is written.
#define LINSTACK_STAY_SCALAR asm volatile("")

// The loops across groups pass over this many again and again, so they should fit in cache.
constexpr Index kGroupsAtOnce = 64;

// Whether each group of the task is one run of evenly spaced rows.
inline bool has_equal_groups(const Grouping& grouping, const Task& task) {
  return !grouping.starts && task.slices == 1 && grouping.total == grouping.groups * grouping.run;
}

// A matrix with a row for each group, or the same constants for all if the job has none.
struct PerGroup {
  const float* data;
  Index stride;

  PerGroup(const float* given, Index width, const Constant& absent)
      : data(given ? given : absent.values), stride(given ? width : 0) {}
  const float* of(Index group) const { return data + group * stride; }
};

// A scalar product whose innermost loop runs across the groups, since all else is too short.
template <class Pointer, int Inputs>
__attribute__((noinline)) void across_groups(const Product job, const Task task) {
  const PerGroup input_scale(job.input_scale, Inputs, kOnes), bias(job.bias, job.outputs, kZeros),
      output_scale(job.output_scale, job.outputs, kOnes);
  for (Index first = task.groups.begin; first < task.groups.end; first += kGroupsAtOnce) {
    const Index end = std::min(first + kGroupsAtOnce, task.groups.end);
    for (Index row = 0; row < job.grouping.run; ++row) {
      for (Index output = task.outputs.begin; output < task.outputs.end; ++output) {
        const Pointer x = Pointer(job.x.data) + row * job.x.row_stride;
        const Pointer weights = Pointer(job.weights.data) + output * job.weights.output_stride;
        const Pointer y = Pointer(job.y.data) + (row * job.y.row_stride + output);
        for (Index group = first; group < end; ++group) {
          LINSTACK_STAY_SCALAR;
          float sum = 0;
          LINSTACK_UNROLL
          for (int k = 0; k < Inputs; ++k)
            sum +=
                (x + group * job.x.segment_stride + k * job.x.column_stride).value() *
                input_scale.of(group)[k] *
                (weights + group * job.weights.group_stride + k * job.weights.input_stride).value();
          (y + group * job.y.segment_stride)
              .set(sum * output_scale.of(group)[output] + bias.of(group)[output]);
        }
      }
    }
  }
}

// A product that takes one row at a time, with vectors along its inputs or else its outputs.
template <class Pointer, bool AlongInputs>
__attribute__((noinline)) void row_by_row(const Product job, const Task task) {
  const PerGroup input_scale(job.input_scale, job.inputs, kOnes),
      bias(job.bias, job.outputs, kZeros), output_scale(job.output_scale, job.outputs, kOnes);
  const Index first = task.outputs.begin, outputs = task.outputs.size();
  const auto multiply = [&](Index group, Pointer x, Pointer y) LINSTACK_ALWAYS {
    Pointer weights = Pointer(job.weights.data) +
                      (group * job.weights.group_stride + first * job.weights.output_stride);
    const float* scale = input_scale.of(group);
    const bool adds = job.adds || (job.summed && group > 0);
    const float* factor = output_scale.of(group) + first;
    const float* addend = adds ? y.floats() : bias.of(group) + first;
    if constexpr (AlongInputs) {
      for (Index output = 0; output < outputs; ++output, weights += job.weights.output_stride) {
        Vector sums{};
        for_each_vector(job.inputs, [&](Index k, auto part) LINSTACK_ALWAYS {
          sums += get_at(part, x + k) * part.get(scale + k) * get_at(part, weights + k);
        });
        (y + output).set(sum_lanes(sums) * factor[output] + addend[output]);
      }
    } else {
      for_each_vector(outputs, [&](Index at, auto part) LINSTACK_ALWAYS {
        Vector sum{};
        for (Index k = 0; k < job.inputs; ++k)
          sum += (x + k * job.x.column_stride).value() * scale[k] *
                 get_at(part, weights + (k * job.weights.input_stride + at));
        put_at(part, y + at, sum * part.get(factor + at) + part.get(addend + at));
      });
    }
  };
  const auto multiply_run = [&](const Run& run) LINSTACK_ALWAYS {
    Pointer x = job.x.at<Pointer>(run, 0), y = job.y.at<Pointer>(run, first);
    for (Index row = 0; row < run.count; ++row, x += job.x.row_stride, y += job.y.row_stride)
      multiply(run.group, x, y);
  };
  if (has_equal_groups(job.grouping, task)) {
    for (Index group = task.groups.begin; group < task.groups.end; ++group)
      multiply_run({group, group, 0, job.grouping.run});
  } else {
    Cursor cursor(job.grouping, task, task.groups);
    for (Run run; (run = cursor.take(job.grouping.total)).count;) multiply_run(run);
  }
}

// Runs the task and returns true, unless another method is faster.
template <class Pointer>
bool ran_as_tiny(const Product& job, const Task& task) {
  constexpr Index kMostInputsAcross = 8, kNever = std::numeric_limits<Index>::max();
  const Index inputs = job.inputs, outputs = job.outputs;
  const Index rows = job.typical_rows ? job.typical_rows : job.grouping.mean_rows();
  if (job.column_sums || !rows || !inputs || std::max(inputs, outputs) > kMaxColumns) return false;

  // These are the cycles for one row. The other methods mostly have a fixed cost for each group.
  const Index others = (job.weights.shared ? 40 : 160) / rows + (rows <= 16 ? 12 : 0);
  const bool can_go_across = inputs <= kMostInputsAcross && has_equal_groups(job.grouping, task) &&
                             !job.summed && !job.adds;
  const Index across = can_go_across ? outputs * (inputs + 1) : kNever;
  const Index along_outputs = job.weights.output_stride == 1 || outputs == 1
                                  ? ceil_div(outputs, kLanes) * (2 * inputs + 6) + 4
                                  : kNever;
  const Index along_inputs = job.weights.input_stride == 1 && job.x.column_stride == 1
                                 ? outputs * (2 * ceil_div(inputs, kLanes) + 4) + 4
                                 : kNever;
  const Index least = std::min({across, along_outputs, along_inputs});
  if (least >= others) return false;
  if (least == across) {
    with_constant<kMostInputsAcross>(
        inputs, [&](auto count) { across_groups<Pointer, decltype(count)::value>(job, task); });
  } else {
    (least == along_inputs ? row_by_row<Pointer, true> : row_by_row<Pointer, false>)(job, task);
  }
  return true;
}

// The same scalar loops for an outer product. `Rows` is the number of rows of each group, or 0 if
// that is known only as the task runs.
template <class Pointer, bool HasScales, int Rows>
__attribute__((noinline)) void across_groups(const OuterProduct job, const OuterSums sums,
                                             const Task task) {
  const Index rows = Rows ? Rows : job.grouping.run, inputs = job.inputs, outputs = job.outputs;
  const auto sum_of_rows = [&](auto term) LINSTACK_ALWAYS {
    float sum = 0;
    for (Index row = 0; row < rows; ++row) {
      LINSTACK_STAY_SCALAR;
      sum += term(row);
    }
    return sum;
  };
  if (HasScales && job.weight_grad)
    clear(job.weight_grad.floats(), inputs, task.outputs, task.inputs);
  if (sums.r_grad) clear(sums.r_grad, inputs, task.groups, task.inputs);
  if (sums.s_grad) clear(sums.s_grad, outputs, task.groups, task.outputs);
  for (Index first = task.groups.begin; first < task.groups.end; first += kGroupsAtOnce) {
    const Index end = std::min(first + kGroupsAtOnce, task.groups.end);
    for (Index output = task.outputs.begin; output < task.outputs.end; ++output) {
      const Pointer dy_column = Pointer(job.dy.data) + output * job.dy.column_stride;
      const auto dy = [&](Index group, Index row) LINSTACK_ALWAYS {
        return (dy_column + group * job.dy.segment_stride + row * job.dy.row_stride).value();
      };
      for (Index group = first; sums.bias_grad && group < end; ++group)
        sums.bias_grad[group * outputs + output] =
            sum_of_rows([&](Index row) { return dy(group, row); });
      if (!HasScales && !job.weight_grad) continue;

      for (Index input = task.inputs.begin; input < task.inputs.end; ++input) {
        const Pointer x = Pointer(job.x.data) + input * job.x.column_stride;
        const Index weight_at =
            output * job.weights.output_stride + input * job.weights.input_stride;
        const float weight = HasScales ? (Pointer(job.weights.data) + weight_at).value() : 0;
        float shared_gradient = 0;
        for (Index group = first; group < end; ++group) {
          const float sum = sum_of_rows([&](Index row) {
            return dy(group, row) *
                   (x + group * job.x.segment_stride + row * job.x.row_stride).value();
          });
          const Index r_at = group * inputs + input, s_at = group * outputs + output;
          if constexpr (HasScales) {
            shared_gradient += sum * job.r[r_at] * job.s[s_at];
            if (sums.r_grad) sums.r_grad[r_at] += sum * weight * job.s[s_at];
            if (sums.s_grad) sums.s_grad[s_at] += sum * weight * job.r[r_at];
          } else {
            (Pointer(job.weight_grad) + (s_at * inputs + input)).set(sum);
          }
        }
        if (HasScales && job.weight_grad)
          job.weight_grad.floats()[output * inputs + input] += shared_gradient;
      }
    }
  }
}

// Runs the task and returns true, unless the tiles are faster.
template <class Pointer>
bool ran_as_tiny(const OuterProduct& job, const OuterSums& sums, const Task& task) {
  constexpr Index kCyclesToStartAGroup = 200;
  const bool has_scales = job.r;
  const Index rows = job.grouping.run;
  const double cycles = 1. * job.outputs * (job.inputs + 1) * (rows + (has_scales ? 3 : 1));
  if (job.adds_to_first) return false;  // These loops overwrite the gradient.
  // With a shared weight and no scales, the tiles take many groups at once.
  if (!has_equal_groups(job.grouping, task) || rows == 0 || job.weights.shared != has_scales ||
      cycles > kCyclesToStartAGroup)
    return false;
  if (has_scales) {
    rows == 1 ? across_groups<Pointer, true, 1>(job, sums, task)
              : across_groups<Pointer, true, 0>(job, sums, task);
  } else {
    rows == 1 ? across_groups<Pointer, false, 1>(job, sums, task)
              : across_groups<Pointer, false, 0>(job, sums, task);
  }
  return true;
}
