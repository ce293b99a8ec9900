// Names the limit behind a failure to get a thread, a process or a descriptor, and its present use.
#pragma once

#include <sys/types.h>

#include <string>
#include <string_view>

namespace shoal::sys {

// `pid` may be a zombie.
std::string thread_limits(pid_t pid);
std::string descriptor_limit(pid_t pid);

// One of the above if `text`, an error message or the end of stderr, shows such a failure. Otherwise empty.
std::string shortage_behind(std::string_view text, pid_t pid);

}  // namespace shoal::sys
