#include "threads.h"

#include <atomic>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace linstack {
namespace {

constexpr double kCyclesWorthAThread = 12000;

ThreadPool pool{};

struct alignas(64) Scratch {
  char bytes[kScratchBytes + kBufferBytes];
};

// Kept for the life of the thread: fresh pages cost more than a small layer does.
void* thread_scratch() {
  thread_local std::unique_ptr<Scratch> scratch;
  if (!scratch) scratch.reset(new (std::nothrow) Scratch);
  return scratch.get();
}

// The bits that say how a thread rounds, and whether it flushes subnormal numbers to zero.
#if defined(__x86_64__)
std::uint64_t float_mode() { return _mm_getcsr() & ~std::uint64_t{_MM_EXCEPT_MASK}; }
void set_float_mode(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
#elif defined(__aarch64__)
std::uint64_t float_mode() {
  std::uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
std::uint64_t float_mode() { return 0; }
void set_float_mode(std::uint64_t) {}
#endif

struct alignas(64) Queue {
  std::atomic<Index> next;
  Index end;
};

struct Work {
  const std::function<void(Index, void*)>& body;
  std::vector<Queue> queues;
  std::uint64_t callers_float_mode;
};

// A thread starts on its own queue, whose data its cache may still hold, then helps the others.
void drain(Index first_queue, Index, void* context) {
  Work& work = *static_cast<Work*>(context);
  void* scratch = thread_scratch();
  if (!scratch) return;
  // torch.set_flush_denormal reaches only the thread that calls it, and any thread may get a task.
  const std::uint64_t own_float_mode = float_mode();
  if (own_float_mode != work.callers_float_mode) set_float_mode(work.callers_float_mode);
  const Index count = static_cast<Index>(work.queues.size());
  for (Index offset = 0; offset < count; ++offset) {
    Queue& queue = work.queues[(first_queue + offset) % count];
    while (queue.next.load(std::memory_order_relaxed) < queue.end) {
      const Index task = queue.next.fetch_add(1, std::memory_order_relaxed);
      if (task < queue.end) work.body(task, scratch);
    }
  }
  if (own_float_mode != work.callers_float_mode) set_float_mode(own_float_mode);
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
  Work work{body, std::vector<Queue>(threads), float_mode()};
  for (Index thread = 0; thread < threads; ++thread) {
    const Range own = piece(tasks, thread, threads);
    work.queues[thread].next = own.begin;
    work.queues[thread].end = own.end;
  }
  if (pool.parallel_for(0, threads, 1, drain, &work) != 0)
    throw std::runtime_error("torch_parallel_for failed");
}

}  // namespace linstack
