// Lets Ctrl-C end a fused run, which can take as long as many of torch's operators together.
#pragma once

#include <Python.h>

#include <atomic>
#include <chrono>
#include <thread>

#include "tensor.h"

namespace linstack {

class Signals {
 public:
  // Any thread asks this between two pieces of work, while its scratch is free. Now and then the
  // thread that made the call runs Python's handlers, which do nothing outside the main thread.
  bool have_raised() {
    if (!raised_ && std::this_thread::get_id() == caller_ && Clock::now() >= next_look_) {
      const PyGILState_STATE gil = PyGILState_Ensure();
      raised_ = PyErr_CheckSignals() != 0;
      PyGILState_Release(gil);
      next_look_ = Clock::now() + kPause;
    }
    return raised_;
  }

  // Call this outside the tasks.
  void pass_on() const {
    if (raised_) throw PythonError{};
  }

 private:
  using Clock = std::chrono::steady_clock;
  // To get the GIL from a busy thread takes 5 ms.
  static constexpr std::chrono::milliseconds kPause{100};

  const std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_look_ = Clock::now() + kPause;
  std::atomic<bool> raised_{false};
};

}  // namespace linstack
