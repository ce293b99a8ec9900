#pragma once

#include "shoal/agent/worker_table.h"

namespace shoal::agent {

// Starts and ends a host's workers as the driver orders, tells it how they ended, and decides when the run is
// over. The agent is the parent of every worker and adopts their orphans, so no process can slip away.
class HostSupervisor {
 public:
  using Obey = std::function<void(rpc::ToAgent order, std::vector<sys::Fd>& fds)>;

  // `socket` is the driver's, and `greeting` what came first on it. On other hosts a relay is the driver.
  HostSupervisor(sys::PacketSocket socket, pid_t driver, sys::Packet& greeting);
  // Waits limits::kLastOutput at most for what the console has not written.
  ~HostSupervisor();

  // Takes in signals, ended processes and the driver's orders.
  void read(const Obey& obey, Time now);
  // Returns when to come again.
  Time act(Time now);
  void watch(sys::Poller& poller) const;

  void tell_driver(const rpc::FromAgent& message) { socket_.send(rpc::to_packet(message)); }
  void probe(const rpc::Probe& order, Time now);
  // For `shoal stop`. Unless `at_once`, the driver has its grace period to stop the cluster.
  void stop_driver(bool at_once, Time now);
  void end_run(const std::string& ending, Time now);
  void kill_descendants();

  // How the run ended, if it has, and when.
  [[nodiscard]] const std::optional<std::string>& ending() const { return ending_; }
  [[nodiscard]] Time ended_at() const { return ended_at_; }
  [[nodiscard]] bool is_preempted() const { return preempted_until_ != kNever; }
  [[nodiscard]] const rpc::AgentOptions& options() const { return options_; }
  [[nodiscard]] rpc::HostId number() const { return number_; }
  TrackedProcess& driver() { return driver_; }
  WorkerTable& workers() { return workers_; }
  Console& console() { return console_; }

 private:
  struct PendingProbe {
    rpc::CallId call;
    std::vector<rpc::WorkerId> dying;
    Time asked_at;
  };

  void read_signals(Time now);
  void read_driver(const Obey& obey, Time now);
  Time enforce_grace(Time now);
  Time answer_probes(Time now);

  sys::PacketSocket socket_;
  sys::Fd signals_;
  rpc::HostId number_;
  rpc::AgentOptions options_;
  TrackedProcess driver_;
  sys::Fd driver_watch_;
  sys::Event attention_;
  Console console_;
  OomWatch oom_;
  WorkerTable workers_;
  std::deque<PendingProbe> probes_;
  Time next_housekeeping_;
  Time preempted_until_ = kNever;
  Time kill_driver_at_ = kNever;
  bool was_told_to_stop_ = false;
  std::optional<std::string> ending_;
  Time ended_at_;
};

}  // namespace shoal::agent
