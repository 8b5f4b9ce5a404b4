// Runs tasks on torch's own thread pool.
#pragma once

#include <functional>

#include "problem.h"

namespace linstack {

// torch_parallel_for and torch_get_num_threads, from torch's stable C ABI.
struct ThreadPool {
  std::int32_t (*parallel_for)(Index begin, Index end, Index grain,
                               void (*body)(Index begin, Index end, void* context), void* context);
  std::int32_t (*thread_count)(std::uint32_t* count);
};

void attach(ThreadPool pool);

// How many threads are worth waking for this many cycles of work.
Index threads_for(double cycles);

// Calls body(task, scratch) once for each task. Throws std::bad_alloc if there is no scratch.
void run_tasks(Index tasks, Index threads, const std::function<void(Index, void*)>& body);

}  // namespace linstack
