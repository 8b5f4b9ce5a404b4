// Torch's generator for the CPU, as it lies in memory.
//
// Its public get_state and set_state each take the lock by themselves. A thread that drew between
// the two would get our numbers again, so we hold torch's own lock while we draw. Torch promises
// nothing about this layout, and so `is_fresh` checks it before anything is written.
#pragma once

#include <cstring>
#include <mutex>

#include "problem.h"

namespace linstack {

struct TorchGenerator {
  const void* methods;
  std::uint64_t references;
  std::mutex mutex;
  std::int8_t device_type, device_index;
  std::uint64_t dispatch_keys;
  const void* python_object;
  std::uint64_t seed;
  std::int32_t left;  // One more than the number of words that are not yet handed out.
  std::uint8_t is_seeded;
  std::uint32_t next;
  std::uint32_t words[Twister::kWords];

  // Whether this is an unlocked generator that has just been given this seed.
  bool is_fresh(std::uint64_t given) const {
    static const std::mutex unlocked;
    if (device_type != 0 || device_index != -1 || seed != given) return false;
    if (std::memcmp(&mutex, &unlocked, sizeof mutex) != 0) return false;
    return left == 1 && is_seeded == 1 && next == 0 && words[0] == (given & 0xffffffff);
  }

  Twister state() const {
    Twister state;
    std::memcpy(state.words, words, sizeof words);
    state.used = std::clamp<Index>(Twister::kWords + 1 - left, 0, Twister::kWords);
    return state;
  }

  void set_state(const Twister& state) {
    std::memcpy(words, state.words, sizeof words);
    left = static_cast<std::int32_t>(Twister::kWords + 1 - state.used);
    next = static_cast<std::uint32_t>(state.used);
  }
};

}  // namespace linstack
