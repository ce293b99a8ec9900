#pragma once

#include <sys/types.h>

#include <deque>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shoal/base/clock.h"
#include "shoal/recorder/drain.h"
#include "shoal/rpc/agent_messages.h"

namespace shoal::agent {

// Starts a host's workers, reports how they end, keeps their records, and leaves nothing behind.
//
// It is the parent of every worker and adopts their orphans, so no process can slip away. It has one
// thread, because a worker's death signal follows the thread that started it.
class Agent {
 public:
  Agent(sys::Fd socket, pid_t driver);
  Agent(const Agent&) = delete;
  Agent& operator=(const Agent&) = delete;
  // Kills every descendant.
  ~Agent();

  // Returns when the driver is gone or done, or on SIGTERM.
  void run();

 private:
  struct Child {
    pid_t pid = 0;
    recorder::Drain record;
    Time kill_at = kNever;
  };

  struct PendingProbe {
    rpc::CallId call;
    std::vector<rpc::WorkerId> dying;
    Time give_up_at;
  };

  void on(const rpc::Greet& message, std::vector<sys::Fd>& fds);
  void on(const rpc::StartWorker& message, std::vector<sys::Fd>& fds);
  void on(const rpc::EndWorker& message, std::vector<sys::Fd>& fds);
  void on(const rpc::Probe& message, std::vector<sys::Fd>& fds);
  void tell_driver(const rpc::FromAgent& message);
  // False if asked to terminate.
  bool read_signals();
  void reap();
  // Returns when to come again.
  Time act_on_time(Time now);
  void drain_records();

  sys::PacketSocket socket_;
  pid_t driver_;
  sys::Fd driver_watch_;
  sys::Fd signals_;
  std::string folder_;
  std::optional<recorder::Drain> driver_record_;
  std::map<rpc::WorkerId, Child> children_;
  std::deque<PendingProbe> probes_;
  Time next_drain_;
};

}  // namespace shoal::agent
