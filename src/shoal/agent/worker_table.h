#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "shoal/agent/child.h"

namespace shoal::agent {

// This host's workers: those that wait to start, those that run, and the latest that have ended.
class WorkerTable {
 public:
  using OnExit = std::function<void(rpc::WorkerId, rpc::Exit)>;

  WorkerTable(const rpc::AgentOptions& options, Console& console, OomWatch& oom, OnExit on_exit)
      : options_(&options), console_(&console), oom_(&oom), on_exit_(std::move(on_exit)) {}

  void add(rpc::StartWorker order, std::vector<sys::Fd> fds, Time now);
  // From this host's clock to the run's. No worker starts while it is unknown.
  void set_clock_offset(std::optional<Duration> offset);
  // From now on so many ended workers are remembered, or as many as were present at once.
  void keep_ended(std::size_t count) { kept_ended_ = count; }
  void proceed(rpc::WorkerId worker);
  void end(const rpc::EndWorker& order, Time now);
  // Kills them all, with no grace.
  void end_all(const std::string& reason, Time now);
  // Collects every process that has ended, adopted orphans too.
  void reap(Time now);
  // Starts and kills what is due. Returns when to come again.
  Time act(Time now, bool preempted);

  void watch(sys::Poller& poller) const;
  void read_pipes(const sys::Poller& poller, Time now);

  [[nodiscard]] const std::map<rpc::WorkerId, Child>& present() const { return present_; }
  // Those of the workers that have started.
  [[nodiscard]] TrackedProcesses processes() const;
  [[nodiscard]] bool is_over() const { return present_.empty() && leftovers_.empty(); }
  // In the order of their ends.
  [[nodiscard]] const std::deque<Child>& ended() const { return ended_; }
  // Grows with every start and end.
  [[nodiscard]] std::uint64_t changes() const { return changes_; }
  // Those that have ended by a fault since the last time.
  std::vector<rpc::WorkerId> take_deaths() { return std::exchange(deaths_, {}); }

 private:
  // A worker that has ended, while processes that it started have not.
  struct Leftovers {
    pid_t root = 0;
    std::optional<rpc::Exit> untold{};  // a stop is over only when they have; a death is told at once
  };

  [[nodiscard]] bool is_gone(rpc::WorkerId worker) const;
  std::shared_ptr<SetupProcess> setup_for(const sys::Command& command);
  // Throws an Error if it never will be.
  bool is_prepared(Child& child);
  // True if it has started now.
  bool start_if_free(Child& child, Time now);
  void reap_other(pid_t pid);
  void end_leftovers();
  void retire(const Child& child);
  void retire_unstarted(Child& child, const std::string& trouble, Time now);

  const rpc::AgentOptions* options_;
  Console* console_;
  OomWatch* oom_;
  OnExit on_exit_;
  std::map<rpc::WorkerId, Child> present_;
  std::deque<Child> ended_;
  std::map<rpc::WorkerId, Leftovers> leftovers_;
  std::map<sys::Command, std::weak_ptr<SetupProcess>> setups_;
  std::vector<std::shared_ptr<Output>> outputs_;
  std::vector<rpc::WorkerId> deaths_;
  std::size_t kept_ended_ = limits::kEndedWorkers;
  std::size_t most_present_ = 0;
  std::uint64_t changes_ = 0;
  std::optional<Duration> clock_offset_ = Duration::zero();
};

}  // namespace shoal::agent
