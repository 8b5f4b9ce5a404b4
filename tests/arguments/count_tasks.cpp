// Prints into how many tasks the scheduler cuts the backward pass of a logsumexp with a shared
// weight and 37,000 outputs. Its argument is the number of threads, of which it starts none.
#include <cstdio>
#include <cstdlib>

#include "../../csrc/schedule.h"
#include "../../csrc/threads.h"

namespace linstack {

Index thread_count, first_tasks;

Index threads_for(double) { return thread_count; }

void run_tasks(Index tasks, Index, const std::function<void(Index, void*)>&) {
  if (!first_tasks) first_tasks = tasks;
}

}  // namespace linstack

int main(int, char** arguments) {
  using namespace linstack;
  thread_count = std::atoi(arguments[1]);
  float unused;
  Reduction job{};
  job.grouping = {32, 128, 32 * 128, nullptr, nullptr};
  job.inputs = 128, job.outputs = 37000, job.terms = 32;
  job.logsumexp = job.weights.shared = true;
  job.dy.data = job.x_grad = job.weight_grad = job.bias_grad = &unused;
  run({"avx512", 16, 64, 512, nullptr, nullptr, nullptr}, job);
  std::printf("%ld\n", static_cast<long>(first_tasks));
}
