#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shoal::sys {

struct Cgroup {
  std::string folder;
  bool unified = false;  // version 2
};

// The groups that bound this process's use of `controller`, such as "memory": its own first, then those
// above it. `root` stands for "/".
std::vector<Cgroup> cgroups_of(const std::string& controller, const std::string& root = "");

// The number after `key` on the first line of a file that starts with it.
std::optional<std::uint64_t> number_in(const std::string& path, const std::string& key = "");

}  // namespace shoal::sys
