// std::atomic::wait is private to a process and has no time-out; these work on shared memory.
#pragma once

#include <atomic>
#include <cstdint>

#include "shoal/base/clock.h"

namespace shoal::sys {

// Sleeps while `word` holds `expected`. Returns false at the deadline or after a signal.
bool futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, Time deadline);

void futex_wake(std::atomic<std::uint32_t>& word, int sleepers = 1);

}  // namespace shoal::sys
