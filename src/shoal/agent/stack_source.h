#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "shoal/agent/stacks.h"
#include "shoal/base/noncopyable.h"
#include "shoal/rpc/messages.h"
#include "shoal/sys/fd.h"

namespace shoal::agent {

// A Python process that writes its stacks to this file when asked.
class StackSource : public Interface {
 public:
  StackSource(pid_t pid, sys::Fd stack_file, std::string package);

  [[nodiscard]] virtual pid_t pid() const { return pid_; }

  // False if no answer can come, as from a stopped process or one that has not loaded Shoal yet.
  [[nodiscard]] bool ask_for_stacks() const;
  // As much as it has written since.
  [[nodiscard]] StackDump stacks() const;

 private:
  pid_t pid_;
  sys::Fd stack_file_;
  std::string package_;
};

using StackSources = std::map<rpc::WorkerId, const StackSource*>;

}  // namespace shoal::agent
