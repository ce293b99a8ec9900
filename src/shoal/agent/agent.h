#pragma once

#include <sys/types.h>

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "shoal/agent/agent_links.h"
#include "shoal/agent/control_socket.h"
#include "shoal/agent/examination.h"
#include "shoal/agent/snapshot.h"
#include "shoal/agent/stdio_writer.h"
#include "shoal/agent/usage_log.h"
#include "shoal/agent/watchdog.h"
#include "shoal/agent/worker_table.h"

namespace shoal::agent {

// Starts a host's workers, explains how they end, keeps their records and logs, and leaves nothing behind.
//
// It is the parent of every worker and adopts their orphans, so no process can slip away. All but the
// writing to the console happens on one thread, because a worker's death signal follows the thread that
// started it.
class Agent {
 public:
  // `socket` is the driver's, and `greeting` what came first on it.
  Agent(sys::PacketSocket socket, pid_t driver, sys::Packet greeting);
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  // Kills every descendant.
  ~Agent();

  // Returns when the run has ended and its workers are gone.
  void run();

 private:
  struct PendingProbe {
    rpc::CallId call;
    std::vector<rpc::WorkerId> dying;
    Time asked_at;
  };

  void on(const rpc::Greet& message, std::vector<sys::Fd>& fds);
  void on(rpc::StartWorker message, std::vector<sys::Fd>& fds);
  void on(const rpc::EndWorker& message, std::vector<sys::Fd>& fds);
  void on(const rpc::Probe& message, std::vector<sys::Fd>& fds);
  void on(rpc::Survey message, std::vector<sys::Fd>& fds);
  void on(const rpc::Goodbye& message, std::vector<sys::Fd>& fds);
  void on(const rpc::Proceed& message, std::vector<sys::Fd>& fds);
  void on(rpc::AddHost message, std::vector<sys::Fd>& fds);
  void on(rpc::Placed message, std::vector<sys::Fd>& fds);
  void on(rpc::LoseHost message, std::vector<sys::Fd>& fds);
  void tell_driver(const rpc::FromAgent& message);

  void read_signals(Time now);
  void read_driver(Time now);
  void serve_clients(Time now);
  void serve_head(Time now);
  void report(Ask question, Time now);
  void ask_for_survey();
  void begin_examination(Time now);
  void drain_records();
  void note_usage(Time now);
  void end_run(const std::string& ending, Time now);
  // Each returns when to come again.
  Time answer_probes(Time now);
  Time answer_status(Time now);
  Time answer_glance(Time now);
  Time examine(Time now);
  Time do_housekeeping(Time now);
  Time enforce_grace(Time now);
  void sleep_until(Time next);

  [[nodiscard]] TrackedProcesses processes() const;
  [[nodiscard]] std::vector<ProgressNote> progress_notes() const;
  [[nodiscard]] std::string state(const Examination* examination, Time now) const;
  void save_state(Time now);

  sys::PacketSocket socket_;
  sys::Fd signals_;
  rpc::AgentOptions options_;
  TrackedProcess driver_;
  sys::Fd driver_watch_;
  sys::Event attention_;
  StdioWriter stdio_;
  Console console_;
  RemoteAgents remotes_;
  std::optional<HeadClient> head_;  // on any host but the driver's, where a relay is the driver
  OomWatch oom_;
  WorkerTable workers_;
  ControlSocket control_;
  StallWatch stalls_;
  StartWatch starts_;
  std::optional<Examination> examination_;
  std::uint64_t examination_asked_ = 0;  // by the head
  std::optional<UsageLog> usage_;
  Time status_due_ = kNever;
  Time glance_due_ = kNever;
  std::optional<Survey> glanced_calls_;
  Time remotes_due_ = kNever;  // at the end
  std::deque<PendingProbe> probes_;
  Time next_housekeeping_;
  std::uint64_t saved_progress_ = 0;
  Time saved_at_;
  Time preempted_until_ = kNever;
  Time kill_driver_at_ = kNever;
  bool was_told_to_stop_ = false;
  std::optional<std::string> ending_;
};

}  // namespace shoal::agent
