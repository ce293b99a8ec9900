#pragma once

#include "shoal/rpc/call_table.h"
#include "shoal/rpc/outbox.h"
#include "shoal/rpc/registry.h"
#include "shoal/rpc/unread_errors.h"

namespace shoal::rpc {

// Decides who is to blame for a failed call, words the failure, and keeps those that nobody has read.
//
// A rank in a collective sees a dying peer's sockets close before the agent sees the death. So a rank's error
// only makes its call suspect, and is blamed once a probe has found no peer dying.
class FailureTracker {
 public:
  FailureTracker(const CallTable& calls, Registry& registry, Outbox& outbox)
      : calls_(&calls), registry_(&registry), outbox_(&outbox) {}

  void on_error(ActiveCall& call, WorkerId from, Raised error);
  // Sets the worker's refusal if its end is a death, and prints what no caller will hear of.
  void on_exit(WorkerId worker, const Exit& exit);

  // The failure of a suspect call whose first error stands, unless a worker that it needs is gone.
  Failure blame_first_error(const ActiveCall& call);
  // For a call that fails because this worker takes no more calls.
  void blame_worker(const ActiveCall& call, WorkerId worker);

  // For one that is cancelled as it runs, whose ranks' errors are then no news.
  void hush(const ActiveCall& call) { blames_[call.id()].is_hushed = true; }
  // From here on a closed queue is how the run's end shows, and no fault.
  void note_queues_closed() { are_queues_closed_ = true; }

  // Tells the caller, and keeps the failure until somebody has read it.
  void tell_caller(const ActiveCall& call, const Failure& failure, bool started);
  void forget(CallId call);
  // For the ranks that have failed alike since their caller was last told.
  [[nodiscard]] bool wants_ticks() const { return !untold_.empty(); }
  void tick();
  UnreadErrors& unread() { return unread_; }

 private:
  struct Blame {
    std::string first_to_fail{};        // a worker's label
    Failure first_error{};              // its text waits for the ranks that raise the same
    std::vector<std::string> errors{};  // the different ones so far
    bool is_hushed = false;             // they follow from a stop
    std::string mesh_of_alike{};
    std::set<HostId> hosts_of_alike{};
    std::vector<std::uint32_t> alike{};  // the ranks that raised the first error, in order
    std::size_t told = 0;                // how many of them the caller knows of
  };

  void on_later_error(const ActiveCall& call, const WorkerInfo& info, const Raised& error);
  void tell_of_alike(CallId id);
  const WorkerInfo* stopped_peer(const ActiveCall& call, WorkerId worker);
  [[nodiscard]] std::string who_raised(const ActiveCall& call) const;
  void note_death(WorkerId worker, const Exit& exit);
  void note_cut_short(WorkerId worker, const Exit& exit);

  const CallTable* calls_;
  Registry* registry_;
  Outbox* outbox_;
  std::unordered_map<CallId, Blame> blames_;  // of the calls that are not sound
  std::set<CallId> untold_;
  UnreadErrors unread_;
  bool are_queues_closed_ = false;
};

}  // namespace shoal::rpc
