#pragma once

#include <atomic>
#include <cstdint>
#include <utility>

#include "shoal/base/noncopyable.h"
#include "shoal/sys/thread.h"

namespace shoal::wire {

// Wakes the sleepers that share a futex with one system call, and none of those that were not added.
class WakeBatch : NonCopyable {
 public:
  ~WakeBatch() { flush(); }

  // Those of another futex are woken now, so that they work while the next are being written to.
  void add(std::atomic<std::uint32_t>& futex, std::uint32_t bit) {
    if (&futex != futex_) flush();
    futex_ = &futex;
    bits_ |= bit;
  }

  void flush() {
    if (bits_ == 0) return;
    futex_->fetch_add(1);  // for one that is about to sleep
    sys::futex_wake_bits(*futex_, std::exchange(bits_, 0));
  }

 private:
  std::atomic<std::uint32_t>* futex_ = nullptr;
  std::uint32_t bits_ = 0;
};

}  // namespace shoal::wire
