#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

#include "shoal/agent/stacks.h"
#include "shoal/recorder/drain.h"

namespace shoal::agent {

// A process whose recorder and stack file the agent holds: the driver, or a worker.
class Subject {
 public:
  // Takes what it needs from `fds`, which are in the order of rpc::WorkerFd.
  Subject(pid_t pid, std::vector<sys::Fd>& fds, std::string record_path, std::string package);

  // Of the Python process, once a wrapper has started one.
  [[nodiscard]] pid_t pid() const;
  [[nodiscard]] const recorder::Board& board() const { return record_.recorder().board(); }
  [[nodiscard]] std::uint64_t progress() const { return record_.recorder().progress(); }
  void drain_record() { record_.run(); }

  // False if no answer can come, as from a stopped process or one that has not loaded Shoal yet.
  [[nodiscard]] bool ask_for_stacks() const;
  // As much as it has written since.
  [[nodiscard]] StackDump stacks() const;

 private:
  mutable pid_t pid_;
  recorder::Drain record_;
  sys::Fd stack_file_;
  std::string package_;
};

}  // namespace shoal::agent
