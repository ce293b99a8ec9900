#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <thread>

#include "shoal/base/clock.h"

namespace shoal::sys {

// Starts a thread with every signal blocked, so that signals stay with the user's threads.
std::thread start_thread(const char* name, std::function<void()> body);

inline constexpr std::uint32_t kAllBits = ~std::uint32_t{0};

// Sleeps while `word` holds `expected`. Returns false at the deadline or after a signal. Unlike
// std::atomic::wait, it works on memory that processes share.
bool futex_wait(std::atomic<std::uint32_t>& word, std::uint32_t expected, Time deadline,
                std::uint32_t bits = kAllBits);

void futex_wake(std::atomic<std::uint32_t>& word, int sleepers = 1);
// Wakes every sleeper that gave one of these bits.
void futex_wake_bits(std::atomic<std::uint32_t>& word, std::uint32_t bits);

}  // namespace shoal::sys
