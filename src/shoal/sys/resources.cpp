#include "shoal/sys/resources.h"

#include <malloc.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <limits>
#include <sstream>

#include "shoal/base/limits.h"
#include "shoal/sys/cgroup.h"
#include "shoal/sys/fd.h"

namespace shoal::sys {
namespace {

constexpr std::uint64_t kUnlimited = std::numeric_limits<std::uint64_t>::max();

struct MemoryFiles {
  const char* limit;
  const char* usage;
  const char* events;
  const char* active_cache;
  const char* inactive_cache;
};

const MemoryFiles& files_of(const Cgroup& group) {
  static constexpr MemoryFiles kVersion1{"/memory.limit_in_bytes", "/memory.usage_in_bytes",
                                         "/memory.oom_control", "total_active_file ", "total_inactive_file "};
  static constexpr MemoryFiles kVersion2{"/memory.max", "/memory.current", "/memory.events", "active_file ",
                                         "inactive_file "};
  return group.unified ? kVersion2 : kVersion1;
}

std::uint64_t machine_memory(const std::string& root, const std::string& key) {
  const auto kibibytes = number_in(root + "/proc/meminfo", key);
  return kibibytes ? *kibibytes * limits::kKiB : kUnlimited;
}

}  // namespace

std::uint64_t available_memory(const std::string& root) {
  std::uint64_t least = machine_memory(root, "MemAvailable:");
  for (const Cgroup& group : cgroups_of("memory", root)) {
    const MemoryFiles& files = files_of(group);
    if (const auto limit = number_in(group.folder + files.limit)) {
      const std::string stat = group.folder + "/memory.stat";
      const std::uint64_t cache =
          number_in(stat, files.active_cache).value_or(0) + number_in(stat, files.inactive_cache).value_or(0);
      const std::uint64_t usage = number_in(group.folder + files.usage).value_or(0);
      least = std::min(least, *limit - std::min(*limit, usage - std::min(usage, cache)));
    }
  }
  return least;
}

void give_back_free_memory() {
#ifdef __GLIBC__
  ::malloc_trim(0);
#endif
}

MemoryLimit memory_limit(const std::string& root) {
  MemoryLimit least{.bytes = machine_memory(root, "MemTotal:")};
  for (const Cgroup& group : cgroups_of("memory", root)) {
    const std::uint64_t limit = number_in(group.folder + files_of(group).limit).value_or(kUnlimited);
    if (limit < least.bytes) least = {.bytes = limit, .cgroup = group.folder};
  }
  return least;
}

std::string oom_counter_file(const std::string& root) {
  for (const Cgroup& group : cgroups_of("memory", root)) {
    if (std::string path = group.folder + files_of(group).events; number_in(path, "oom_kill ")) return path;
  }
  return root + "/proc/vmstat";
}

unsigned usable_cpus(const std::string& root) {
  std::array<cpu_set_t, 8> mask{};  // one holds only 1,024 cores
  check(::sched_getaffinity(0, sizeof mask, mask.data()), "read this process's cores");
  std::int64_t least = CPU_COUNT_S(sizeof mask, mask.data());
  for (const Cgroup& group : cgroups_of("cpu", root)) {
    const auto text_of = [&group](const char* file) { return read_file(group.folder + file).value_or(""); };
    std::istringstream text(group.unified
                                ? text_of("/cpu.max")
                                : text_of("/cpu.cfs_quota_us") + " " + text_of("/cpu.cfs_period_us"));
    std::int64_t quota = 0;
    std::int64_t period = 0;
    if (text >> quota >> period && quota > 0 && period > 0) least = std::min(least, quota / period);
  }
  return static_cast<unsigned>(std::max<std::int64_t>(1, least));
}

}  // namespace shoal::sys
