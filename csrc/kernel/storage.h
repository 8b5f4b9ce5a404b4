// Gives each task of a product or an outer product to the code for its operands' storage.

inline bool any_is_bfloat16(std::initializer_list<Address> operands) {
  return std::any_of(operands.begin(), operands.end(), [](Address at) { return at.is_bfloat16(); });
}

template <class Pointer>
void run_product(const Product& job, const Task& task, ProductScratch& scratch) {
  if (!ran_as_tiny<Pointer>(job, task)) ProductTask<Pointer>(job, task, scratch).run();
}

void product_task(const Product& job, const Task& task, void* scratch) {
  ProductScratch& own = *static_cast<ProductScratch*>(scratch);
  if constexpr (kMultipliesPairs) {
    // With so little to multiply for each number of x, making pairs would take longer than it
    // saves.
    const bool pays =
        job.inputs >= kLanes && (job.x.data.is_bfloat16() || job.outputs >= 2 * kLanes);
    return pays ? ProductTask<Address>(job, task, own).run() : kAvx512.product(job, task, scratch);
  } else if (any_is_bfloat16({job.x.data, job.weights.data, job.y.data, job.against.data})) {
    run_product<Address>(job, task, own);
  } else {
    run_product<FloatAddress>(job, task, own);
  }
}

// Takes each matrix of a bfloat16 gradient part by part, and rounds each part once it has all its
// rows.
inline void in_rounded_parts(const OuterProduct& job, const OuterSums& sums, const Task& task,
                             OuterScratch& scratch) {
  const Index height = even_block(task.outputs.size(), kPartOutputs, kTileRows);
  const Index width = even_block(task.inputs.size(), kPartInputs, kTileColumns);
  for (Index group = task.groups.begin; group < task.groups.end; ++group) {
    Task part{{group, group + 1}, 0, 1, task.outputs, task.inputs};
    if (!job.grouping.count(group) || !task.inputs.size()) {
      OuterProductTask<Address>(job, sums, part, scratch).run();
      continue;
    }
    for (Index output = task.outputs.begin; output < task.outputs.end; output += height) {
      for (Index input = task.inputs.begin; input < task.inputs.end; input += width) {
        part.outputs = {output, std::min(output + height, task.outputs.end)};
        part.inputs = {input, std::min(input + width, task.inputs.end)};
        OuterProductTask<Address>(job, input == task.inputs.begin ? sums : OuterSums{}, part,
                                  scratch)
            .run();
        const Address corner =
            job.weight_grad + ((group * job.outputs + output) * job.inputs + input);
        const Index size = part.inputs.size();
        for (Index row = 0; row < part.outputs.size(); ++row)
          round_row(corner + row * job.inputs, scratch.part + row * size, size);
      }
    }
  }
}

template <class Pointer>
void run_outer_product(const OuterProduct& job, const OuterSums& sums, const Task& task,
                       OuterScratch& scratch) {
  if constexpr (!kMultipliesPairs)
    if (ran_as_tiny<Pointer>(job, sums, task)) return;
  if (job.weight_grad.is_bfloat16()) return in_rounded_parts(job, sums, task, scratch);
  OuterProductTask<Pointer>(job, sums, task, scratch).run();
}

void outer_product_task(const OuterProduct& job, const OuterSums& sums, const Task& task,
                        void* scratch) {
  OuterScratch& own = *static_cast<OuterScratch*>(scratch);
  if constexpr (kMultipliesPairs) {
    if (std::min(job.inputs, job.outputs) < kLanes)
      return kAvx512.outer_product(job, sums, task, scratch);
    run_outer_product<Address>(job, sums, task, own);
  } else if (any_is_bfloat16({job.x.data, job.dy.data, job.weights.data, job.weight_grad})) {
    run_outer_product<Address>(job, sums, task, own);
  } else {
    run_outer_product<FloatAddress>(job, sums, task, own);
  }
}
