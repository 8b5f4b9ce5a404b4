// Sums to which several tasks contribute, added up in a fixed order.
#pragma once

#include <memory>

#include "problem.h"
#include "threads.h"

namespace linstack {

// Copies of one result, for tasks that would otherwise add into the same memory.
template <class Sum>
class Partials {
 public:
  // With floats, the result itself serves as the first copy.
  static constexpr Index kInResult = std::is_same_v<Sum, float>;

  Partials(float* result, Index size, Index copies)
      : result_(result), size_(result ? size : 0), extra_(copies - kInResult) {
    if (size_ * extra_ > 0) data_.reset(new Sum[size_ * extra_]);
  }

  Sum* copy(Index index) const {
    if (size_ == 0) return nullptr;
    if constexpr (kInResult) {
      if (index == 0) return result_;
    }
    return data_.get() + (index - kInResult) * size_;
  }

  Index work() const { return size_ * extra_; }

  void add_up(Index part, Index parts) const {
    if (work() == 0) return;
    const Range range = piece(size_, part, parts, 16);
    Sum* total = copy(0);
    for (Index index = 1; index < extra_ + kInResult; ++index) {
      const Sum* partial = copy(index);
      for (Index at = range.begin; at < range.end; ++at) total[at] += partial[at];
    }
    if constexpr (!kInResult)
      for (Index at = range.begin; at < range.end; ++at)
        result_[at] = static_cast<float>(total[at]);
  }

 private:
  float* result_;
  Index size_, extra_;
  std::unique_ptr<Sum[]> data_;
};

template <class... Sums>
void add_up(const Partials<Sums>&... all) {
  const Index parts = threads_for(0.5 * (all.work() + ...));
  run_tasks(parts, parts, [&](Index part, void*) { (all.add_up(part, parts), ...); });
}

}  // namespace linstack
