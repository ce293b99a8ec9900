#pragma once

#include <sys/types.h>

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "shoal/base/clock.h"
#include "shoal/sys/fd.h"

namespace shoal::sys {

inline constexpr int kFirstInheritedFd = 3;

struct Command {
  std::vector<std::string> arguments;    // the first is the program, which may be on its own PATH
  std::vector<std::string> environment;  // NAME=value
  std::string directory;
  auto operator<=>(const Command&) const = default;
  static auto fields(auto& self) { return std::tie(self.arguments, self.environment, self.directory); }
};

// Where a new process's stdout and stderr go.
struct StdFds {
  int output = 1;
  int errors = 2;
};

// Starts a process in a group of its own, with `inherited` as its descriptors from kFirstInheritedFd on.
// It is killed when the calling thread ends.
pid_t start_process(const Command& command, std::span<const int> inherited, StdFds streams = {});

// What start_process() does in the child, for a process that came about otherwise: it dies with its parent,
// and its descendants can be found. False if that parent is gone already.
bool die_with(pid_t parent);

// The processes below this one that descend from any of `roots`, each with its root. That holds
// whatever they have done to their group, session, parent or variables, and after the root's end.
std::vector<std::pair<pid_t, pid_t>> descendants_of(const std::set<pid_t>& roots);

// Lets this process open as many files as it may. What it starts keeps the earlier limit.
void raise_descriptor_limit();

struct ProcessStatus {
  char state = '?';  // of the main thread, as ps shows it
  pid_t parent = 0;
  bool exiting = false;  // from the moment it starts to die, which is before its sockets close
  std::uint32_t threads = 0;
  std::uint64_t resident_bytes = 0;

  [[nodiscard]] bool is_gone() const { return state == '?'; }
  [[nodiscard]] bool is_stopped() const { return state == 'T' || state == 't'; }
};

ProcessStatus status_of(pid_t pid);
bool descends_from(pid_t pid, pid_t ancestor);
// Over all its threads.
Duration cpu_time_of(pid_t pid);
// Sends the signal to the main thread, unless the process has no handler and would die of it.
bool signal_if_handled(pid_t pid, int signal);

// A descriptor that turns readable when the process ends. Empty on kernels without pidfds.
Fd watch_process(pid_t pid);

std::vector<pid_t> all_processes();
std::vector<pid_t> children_of(pid_t parent);

// "SIGSEGV".
std::string signal_name(int number);

}  // namespace shoal::sys
