// Names the limit behind a failure to get a thread, a process or a descriptor, and its present use.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shoal::sys {

struct ThreadLimit {
  std::uint64_t most = 0;
  std::uint64_t used = 0;
  std::string name{};

  [[nodiscard]] std::uint64_t room() const { return most > used ? most - used : 0; }
  [[nodiscard]] std::string text() const;
};

// The one that leaves the least room. The kernel does not hold root to `ulimit -u`.
std::optional<ThreadLimit> nearest_thread_limit(pid_t pid);

// `pid` may be a zombie.
std::string thread_limits(pid_t pid);
std::string descriptor_limit(pid_t pid);

// One of the above if `text`, an error message or the end of stderr, shows such a failure. Otherwise empty.
std::string shortage_behind(std::string_view text, pid_t pid);

}  // namespace shoal::sys
