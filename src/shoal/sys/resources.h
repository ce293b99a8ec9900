#pragma once

#include <cstdint>
#include <string>

namespace shoal::sys {

// How much more memory this process can take before the machine, or any cgroup above the process, runs
// out. Page cache counts as free. `root` stands for "/".
std::uint64_t available_memory(const std::string& root = "");

}  // namespace shoal::sys
