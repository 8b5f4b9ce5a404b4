#include "threads.h"

#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

namespace linstack {
namespace {

constexpr double kCyclesWorthAThread = 12000;

ThreadPool pool{};

// Kept for the life of the thread: fresh pages cost more than a small layer does.
void* thread_scratch() {
  thread_local std::unique_ptr<void, decltype(&std::free)> scratch(nullptr, std::free);
  void* memory = nullptr;
  if (!scratch && posix_memalign(&memory, 64, kScratchBytes) == 0) scratch.reset(memory);
  return scratch.get();
}

struct alignas(64) Queue {
  std::atomic<Index> next;
  Index end;
};

struct Work {
  const std::function<void(Index, void*)>& body;
  std::vector<Queue> queues;
};

// A thread starts on its own queue, whose data its cache may still hold, then helps the others.
void drain(Index first_queue, Index, void* context) {
  Work& work = *static_cast<Work*>(context);
  void* scratch = thread_scratch();
  if (!scratch) return;
  const Index count = static_cast<Index>(work.queues.size());
  for (Index offset = 0; offset < count; ++offset) {
    Queue& queue = work.queues[(first_queue + offset) % count];
    while (queue.next.load(std::memory_order_relaxed) < queue.end) {
      const Index task = queue.next.fetch_add(1, std::memory_order_relaxed);
      if (task < queue.end) work.body(task, scratch);
    }
  }
}

}  // namespace

void attach(ThreadPool new_pool) { pool = new_pool; }

Index threads_for(double cycles) {
  std::uint32_t count = 1;
  if (cycles < 2 * kCyclesWorthAThread || !pool.thread_count || pool.thread_count(&count) != 0)
    return 1;
  return static_cast<Index>(std::clamp<double>(count, 1, cycles / kCyclesWorthAThread));
}

void run_tasks(Index tasks, Index threads, const std::function<void(Index, void*)>& body) {
  void* scratch = thread_scratch();
  if (!scratch) throw std::bad_alloc();
  threads = std::min(threads, tasks);
  if (threads <= 1) {
    for (Index task = 0; task < tasks; ++task) body(task, scratch);
    return;
  }
  Work work{body, std::vector<Queue>(threads)};
  for (Index thread = 0; thread < threads; ++thread) {
    const Range own = piece(tasks, thread, threads);
    work.queues[thread].next = own.begin;
    work.queues[thread].end = own.end;
  }
  if (pool.parallel_for(0, threads, 1, drain, &work) != 0)
    throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace linstack
