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
  Partials(Address result, Index size, Index copies)
      : result_(result),
        size_(result ? size : 0),
        in_result_(std::is_same_v<Sum, float> && !result.is_bfloat16()),
        extra_(copies - in_result_) {
    if (size_ * extra_ > 0) data_.reset(new Sum[size_ * extra_]);
  }

  Sum* copy(Index index) const {
    if (size_ == 0) return nullptr;
    return index < in_result_ ? result_.as<Sum>() : data_.get() + (index - in_result_) * size_;
  }

  Index work() const { return size_ * extra_; }

  void add_up(Index part, Index parts) const {
    if (work() == 0) return;
    const Range range = piece(size_, part, parts, 16);
    Sum* total = copy(0);
    for (Index index = 1; index < extra_ + in_result_; ++index) {
      const Sum* partial = copy(index);
      for (Index at = range.begin; at < range.end; ++at) total[at] += partial[at];
    }
    if (in_result_) return;
    if constexpr (std::is_same_v<Sum, float>) {
      (result_ + range.begin).fill(total + range.begin, range.size());
    } else {
      for (Index at = range.begin; at < range.end; ++at) {
        const float sum = static_cast<float>(total[at]);
        (result_ + at).fill(&sum, 1);
      }
    }
  }

 private:
  Address result_;
  Index size_;
  Index in_result_;  // This is 1 if the result itself serves as the first copy.
  Index extra_;
  std::unique_ptr<Sum[]> data_;
};

template <class... Sums>
void add_up(const Partials<Sums>&... all) {
  const Index work = (all.work() + ...), parts = threads_for(0.5 * work);
  if (work == 0) return;
  run_tasks(parts, parts, [&](Index part, void*) { (all.add_up(part, parts), ...); });
}

}  // namespace linstack
