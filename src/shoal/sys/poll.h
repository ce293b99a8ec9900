#pragma once

#include <poll.h>

#include <functional>
#include <span>
#include <thread>

#include "shoal/base/clock.h"

namespace shoal::sys {

// Waits for one of the descriptors, the deadline or a signal. Negative descriptors are skipped.
void poll_until(std::span<pollfd> watched, Time deadline);

// Starts a thread with every signal blocked, so that signals stay with the user's threads.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace shoal::sys
