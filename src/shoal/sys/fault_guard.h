// Survives a read of memory that another thread has freed.
#pragma once

#include <atomic>
#include <csetjmp>

#include "shoal/base/noncopyable.h"

namespace shoal::sys {

// Takes over SIGSEGV and SIGBUS while it lives; another thread's fault waits for that to end. It is safe in a
// signal handler. A process may have only one at a time.
class FaultGuard : NonCopyable {
 public:
  FaultGuard();
  ~FaultGuard();

  // False if `read` was cut short. Nothing is unwound, so it must not lock, allocate or change anything.
  template <class Read>
  bool attempt(const Read& read) {
    if (sigsetjmp(escape_, 1) != 0) return false;
    std::atomic_signal_fence(std::memory_order_seq_cst);
    read();
    std::atomic_signal_fence(std::memory_order_seq_cst);
    return true;
  }

 private:
  sigjmp_buf escape_{};
};

}  // namespace shoal::sys
