#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "shoal/agent/stack_source.h"
#include "shoal/base/json.h"
#include "shoal/recorder/drain.h"

namespace shoal::agent {

// Where a process's time has gone.
struct Account {
  Duration age{};
  Duration now{};  // on the run's clock
  Duration waited{};
  Duration waiting{};  // the part of that which still lasts
  Duration cpu{};
  std::uint64_t peak_bytes = 0;
  std::vector<recorder::Total> totals{};
  std::vector<recorder::Event> open{};

  void add_to(JsonObject& json) const;
};

// A process whose recorder and stack file the agent holds: the driver, or a worker.
class TrackedProcess final : public StackSource {
 public:
  // Takes what it needs from `fds`, which are in the order of rpc::WorkerFd.
  TrackedProcess(pid_t pid, std::vector<sys::Fd>& fds, std::string record_path, std::string package);

  // Of the Python process, once a wrapper has started one.
  [[nodiscard]] pid_t pid() const override;
  [[nodiscard]] const recorder::Board& board() const { return record_.recorder().board(); }
  [[nodiscard]] std::uint64_t progress() const { return record_.recorder().progress(); }
  void drain_record() { record_.run(); }
  void set_clock_offset(Duration offset) { record_.recorder().board().clock_offset.store(offset); }

  // Measures recent_cores(), since the last time.
  void sample_cpu(Time now);
  [[nodiscard]] double recent_cores() const { return recent_cores_; }
  [[nodiscard]] Duration sampled_cpu() const { return cpu_; }
  [[nodiscard]] Account account(Time now) const;

 private:
  mutable pid_t python_;
  recorder::Drain record_;
  Time began_ = Clock::now();
  Time sampled_at_ = began_;
  Duration cpu_before_;  // a driver may have lived long before its run
  Duration cpu_{};
  double recent_cores_ = 0;
};

using TrackedProcesses = std::map<rpc::WorkerId, TrackedProcess*>;

inline StackSources stack_sources(const TrackedProcesses& processes) {
  return {processes.begin(), processes.end()};
}

}  // namespace shoal::agent
