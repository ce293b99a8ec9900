#pragma once

#include <sys/types.h>

#include <span>
#include <string>
#include <vector>

#include "shoal/sys/fd.h"

namespace shoal::sys {

inline constexpr int kFirstInheritedFd = 3;

struct Command {
  std::vector<std::string> arguments;    // the first is the program's path
  std::vector<std::string> environment;  // NAME=value
  std::string directory;
};

// Starts a process in a group of its own, with `inherited` as its descriptors from kFirstInheritedFd on.
// It is killed when the calling thread ends. Call this from a single-threaded process.
pid_t start_process(const Command& command, std::span<const int> inherited);

// A descriptor that turns readable when the process ends. Empty on kernels without pidfds.
Fd watch_process(pid_t pid);

// True from the moment a process starts to die, which is before its sockets close.
bool is_exiting(pid_t pid);

std::vector<pid_t> children_of(pid_t parent);

// "SIGSEGV".
std::string signal_name(int number);

}  // namespace shoal::sys
