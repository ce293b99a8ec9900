#pragma once

#include <sys/types.h>

#include <map>
#include <string>

#include "shoal/agent/stacks.h"
#include "shoal/rpc/messages.h"
#include "shoal/sys/fd.h"

namespace shoal::agent {

// A Python process that writes its stacks to this file when asked.
class StackSource {
 public:
  StackSource(pid_t pid, sys::Fd stack_file, std::string package);
  StackSource(const StackSource&) = delete;
  StackSource(StackSource&&) = delete;
  StackSource& operator=(const StackSource&) = delete;
  StackSource& operator=(StackSource&&) = delete;
  virtual ~StackSource() = default;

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
