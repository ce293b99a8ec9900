#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <string>

#include "shoal/base/clock.h"

namespace shoal::agent {

// Follows the kernel's count of out-of-memory kills, since SIGKILL alone does not prove one.
class OomWatch {
 public:
  enum class Verdict : std::uint8_t { kNo, kProbably, kYes };

  // `root` stands for "/".
  explicit OomWatch(pid_t driver, const std::string& root = "");

  void look(Time now);
  // For a process that has just died of SIGKILL. Each kill explains one death.
  Verdict claim(Time now);

 private:
  // Whether the counter covers no process but the driver and its descendants.
  [[nodiscard]] bool counts_this_run_alone() const;

  pid_t driver_;
  std::string file_;
  std::uint64_t count_;
  std::deque<Time> unclaimed_;
};

}  // namespace shoal::agent
