// What the machine and its cgroups allow. `root` stands for "/".
#pragma once

#include <cstdint>
#include <string>

namespace shoal::sys {

// How much more memory this process can take before the machine, or any cgroup above the process, runs
// out. Page cache counts as free.
std::uint64_t available_memory(const std::string& root = "");

// Returns the free pages of this process's heap to the kernel.
void give_back_free_memory();

struct MemoryLimit {
  std::uint64_t bytes = 0;
  std::string cgroup{};  // its folder; empty if the machine's memory is the limit
};

MemoryLimit memory_limit(const std::string& root = "");

// The file that counts the kernel's out-of-memory kills: this process's cgroup's, or else the machine's.
std::string oom_counter_file(const std::string& root = "");

// The least of the affinity mask and every quota above this process, rounded down to one at the least.
unsigned usable_cpus(const std::string& root = "");

}  // namespace shoal::sys
