#pragma once

#include <sys/wait.h>

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/agent/death_cause.h"
#include "shoal/agent/output.h"
#include "shoal/agent/setup_process.h"
#include "shoal/agent/tracked_process.h"
#include "shoal/rpc/agent_messages.h"

namespace shoal::agent {

// One worker, from the request to start it until after its end.
class Child {
 public:
  struct Ending {
    Time time;
    bool fault = false;  // otherwise it was asked to stop
    std::string detail{};
    recorder::Activity activity{};
    rpc::CallId waiting_for = 0;
    StackDump stacks{};
    Account account{};
  };

  Child(rpc::StartWorker order, std::vector<sys::Fd> fds, const rpc::AgentOptions& options, Time now);

  // It holds on to the one that it needs last, so that a fork server stays for a restart.
  void wait_for(std::shared_ptr<SetupProcess> setup, const std::string& doing);
  // Throws an Error if it cannot.
  std::shared_ptr<Output> start(Console& console, Duration clock_offset, Time now);
  void proceed() { order_.precondition.is_held = false; }
  void ask_to_stop(std::string reason, Time now);
  // Takes its stacks, and then kills it. With no `how`, that is part of a stop and no fault.
  void schedule_kill(std::string how, std::string hint, Time now);
  // Enforces the stop, deadlines and SIGTERM. Returns when to come again.
  Time act(Time now, bool preempted, Console& console);

  // Reaps the zombie, and kills its process group.
  rpc::Exit reap(const siginfo_t& ended, OomWatch& oom, Console& console, Time now);
  rpc::Exit never_start(const std::string& trouble, Time now);
  void remove_files() const;

  [[nodiscard]] const rpc::StartWorker& order() const { return order_; }
  [[nodiscard]] std::string label() const;
  [[nodiscard]] pid_t pid() const { return pid_; }
  // Since it was asked for, or once it has started, since then.
  [[nodiscard]] Time since() const { return since_; }
  [[nodiscard]] bool is_stopping() const { return stop_at_ != kNever; }
  [[nodiscard]] SetupProcess* setup() const { return setup_.get(); }
  [[nodiscard]] const std::string& setup_task() const { return setup_task_; }
  // What that is doing, with its last line.
  [[nodiscard]] std::string preparation() const;
  // Null before its start and after its end.
  [[nodiscard]] TrackedProcess* process() const { return process_.get(); }
  [[nodiscard]] const std::optional<Ending>& ending() const { return ending_; }

 private:
  struct PendingKill {
    std::string how;
    std::string hint;
    Time kill_at;
    int signal = SIGKILL;                         // as reported
    std::optional<recorder::CallNote> overrun{};  // it is spared if this ends after all
    bool killed = false;
  };

  [[nodiscard]] std::string file(const char* suffix) const;
  [[nodiscard]] bool is_wrapped() const;
  Time enforce_stop(Time now, Console& console);
  Time enforce_deadline(Time now);
  Time enforce_sigterm(Time now);
  Time enforce_kill(Time now);

  rpc::StartWorker order_;
  std::vector<sys::Fd> fds_;  // until it starts
  const rpc::AgentOptions* options_;
  std::shared_ptr<SetupProcess> setup_;
  std::string setup_task_;
  Time since_;
  pid_t pid_ = 0;
  std::unique_ptr<TrackedProcess> process_;
  std::shared_ptr<Output> output_;
  Time stop_at_ = kNever;
  std::string stop_reason_;
  bool interrupted_ = false;
  Time sigterm_seen_ = kNever;
  std::string sigterm_sender_;
  std::optional<PendingKill> kill_;
  std::optional<Ending> ending_;
};

}  // namespace shoal::agent
