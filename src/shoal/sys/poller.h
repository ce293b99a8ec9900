#pragma once

#include <poll.h>

#include <vector>

#include "shoal/base/clock.h"

namespace shoal::sys {

// Waits for any of several descriptors. They are named anew before each wait. Negative ones are skipped.
class Poller {
 public:
  void watch(int fd, short events = POLLIN) {
    watched_.push_back({.fd = fd, .events = events, .revents = 0});
  }
  // For input, and for room while there is something to send.
  void watch_stream(int fd, bool has_unsent) { watch(fd, has_unsent ? POLLIN | POLLOUT : POLLIN); }
  // The next wait finds input on it at once. For bytes that the kernel has already handed over.
  void mark_readable(int fd) { marked_.push_back(fd); }
  // Until one is ready, the deadline or a signal.
  void wait(Time deadline);

  // What the last wait found.
  [[nodiscard]] short events_of(int fd) const;
  [[nodiscard]] bool was_ready(int fd) const { return events_of(fd) != 0; }

 private:
  std::vector<pollfd> watched_;
  std::vector<int> marked_;
  std::vector<pollfd> ready_;  // sorted
};

// As a Poller of one descriptor. True if it is ready.
bool wait_for(int fd, short events, Time deadline);

}  // namespace shoal::sys
