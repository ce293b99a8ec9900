#pragma once

#include <optional>
#include <span>
#include <string>

#include "shoal/base/noncopyable.h"
#include "shoal/sys/process.h"
#include "shoal/sys/socket.h"

namespace shoal::agent {

// A process that the agent runs once for all the workers that need it: one that builds their environment, or
// a fork server. python/shoal/_worker/fork_server.py is the other side of the latter.
class SetupProcess : NonCopyable {
 public:
  explicit SetupProcess(const sys::Command& command);
  // Kills its process group.
  ~SetupProcess();

  // Zero once it has ended.
  [[nodiscard]] pid_t pid() const { return pid_; }
  // Reaps the zombie.
  void reap();
  // How it ended and the end of what it wrote. Empty while it runs.
  [[nodiscard]] const std::string& ending() const { return ending_; }
  // The end of what it has written.
  [[nodiscard]] std::string output() const;

  std::string take_output();

  // Whether a fork server has said so.
  bool is_ready();
  void watch(sys::Poller& poller) const;
  // As sys::start_process, by a fork of the server. The new process is this one's child.
  pid_t fork(const sys::Command& command, std::span<const int> inherited, sys::StdFds streams);

 private:
  sys::Fd output_;
  std::optional<sys::PacketSocket> socket_;
  pid_t pid_ = 0;
  bool is_ready_ = false;
  std::string ending_;
};

}  // namespace shoal::agent
