#include "shoal/sys/shortage.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>

#include "shoal/base/text.h"
#include "shoal/sys/cgroup.h"
#include "shoal/sys/process.h"

namespace shoal::sys {
namespace {

// As Python, libgomp, LLVM's OpenMP, OpenBLAS, gRPC, Rust, and fork() or std::thread put it.
constexpr std::array kNoThread{"can't start new thread",
                               "Thread creation failed",
                               "Cannot create thread",
                               "pthread_create",
                               "Could not create thread",
                               "failed to spawn thread",
                               "ThreadPoolBuildError",
                               "what():  Resource temporarily unavailable",
                               "fork: Resource temporarily unavailable",
                               "RuntimeError: Resource temporarily unavailable",
                               "[Errno 11] Resource temporarily unavailable"};

std::optional<std::uint64_t> soft_limit(pid_t pid, decltype(RLIMIT_NPROC) resource) {
  rlimit limit{};
  if (::prlimit(pid, resource, nullptr, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

std::uint64_t threads_of_user(std::uint64_t user) {
  std::uint64_t threads = 0;
  for (const pid_t pid : all_processes()) {
    const std::string status = concat("/proc/", pid, "/status");
    if (number_in(status, "Uid:") == user) threads += number_in(status, "Threads:").value_or(0);
  }
  return threads;
}

}  // namespace

std::string ThreadLimit::text() const {
  return concat("The limit on threads and processes for ", name, " is ", most, ", and ", used,
                " are in use now.");
}

std::optional<ThreadLimit> nearest_thread_limit(pid_t pid) {
  std::vector<ThreadLimit> limits;
  const auto user = number_in(concat("/proc/", pid, "/status"), "Uid:");
  if (const auto most = soft_limit(pid, RLIMIT_NPROC); most && user.value_or(0) != 0)
    limits.push_back({.most = *most, .used = threads_of_user(*user), .name = "this user (`ulimit -u`)"});
  for (const Cgroup& group : cgroups_of("pids")) {
    const std::string file = group.folder + "/pids.max";
    if (const auto most = number_in(file)) {
      limits.push_back({.most = *most,
                        .used = number_in(group.folder + "/pids.current").value_or(0),
                        .name = concat("its cgroup (", file, ")")});
    }
  }
  if (limits.empty()) return std::nullopt;
  return *std::ranges::min_element(limits, {}, &ThreadLimit::room);
}

std::string thread_limits(pid_t pid) {
  const std::optional<ThreadLimit> limit = nearest_thread_limit(pid);
  return limit ? limit->text() + " Raise it, or lower spawn()'s threads=."
               : "No limit on threads is set, so memory for a thread's stack may have run out.";
}

std::string descriptor_limit(pid_t pid) {
  const std::uint64_t most = soft_limit(pid, RLIMIT_NOFILE).value_or(0);
  return concat("The limit on open files for a process is ", most,
                ", and all were in use. Raise it with `ulimit -n`, or look for a leak.");
}

std::string shortage_behind(std::string_view text, pid_t pid) {
  const auto shows = [text](std::string_view sign) { return text.find(sign) != std::string_view::npos; };
  if (shows("Too many open files") && !shows("in system")) return descriptor_limit(pid);
  return std::ranges::any_of(kNoThread, shows) ? thread_limits(pid) : "";
}

}  // namespace shoal::sys
