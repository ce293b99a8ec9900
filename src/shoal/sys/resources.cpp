#include "shoal/sys/resources.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <sstream>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/fd.h"

namespace shoal::sys {
namespace {

constexpr std::uint64_t kUnlimited = std::numeric_limits<std::uint64_t>::max();

// The number on the first line that starts with `key`.
std::optional<std::uint64_t> number_in(const std::string& path, const std::string& key = "") {
  const std::string text = concat("\n", read_file(path).value_or(""));
  const std::size_t line = text.find(concat("\n", key));
  std::uint64_t number = 0;
  if (line == std::string::npos || !(std::istringstream(text.substr(line + 1 + key.size())) >> number))
    return {};
  return number;
}

struct CgroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* active_cache;
  const char* inactive_cache;
};

constexpr CgroupFiles kVersion1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                "total_active_file ", "total_inactive_file "};
constexpr CgroupFiles kVersion2{"/sys/fs/cgroup", "/memory.max", "/memory.current", "active_file ",
                                "inactive_file "};

std::uint64_t headroom(const std::string& root, const CgroupFiles& files, std::string group) {
  std::uint64_t least = kUnlimited;
  while (true) {
    const std::string folder = std::string(root).append(files.mount).append(group);
    if (const auto limit = number_in(folder + files.limit)) {
      const std::string stat = folder + "/memory.stat";
      const std::uint64_t cache =
          number_in(stat, files.active_cache).value_or(0) + number_in(stat, files.inactive_cache).value_or(0);
      const std::uint64_t usage = number_in(folder + files.usage).value_or(0);
      least = std::min(least, *limit - std::min(*limit, usage - std::min(usage, cache)));
    }
    const std::size_t slash = group.rfind('/');
    if (slash == std::string::npos) return least;
    group.resize(slash);
  }
}

}  // namespace

std::uint64_t available_memory(const std::string& root) {
  const auto kibibytes = number_in(root + "/proc/meminfo", "MemAvailable:");
  std::uint64_t least = kibibytes ? *kibibytes * limits::kKiB : kUnlimited;
  std::istringstream groups(read_file(root + "/proc/self/cgroup").value_or(""));
  for (std::string line; std::getline(groups, line);) {
    const std::string group = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (line.starts_with("0::")) least = std::min(least, headroom(root, kVersion2, group));
    if (line.find(":memory:") != std::string::npos) least = std::min(least, headroom(root, kVersion1, group));
  }
  return least;
}

}  // namespace shoal::sys
