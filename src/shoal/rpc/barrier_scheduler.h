#pragma once

#include <map>
#include <optional>
#include <set>

#include "shoal/rpc/call_table.h"
#include "shoal/rpc/outbox.h"

namespace shoal::rpc {

// Holds calls back from their workers: weight pushes that are not due, calls at a push's gate, and the same
// caller's later calls that share a worker with a held one and so must not overtake it.
//
// A push's ranks wait for each other inside it, so it must not be queued behind a method that needs one of
// them: a trainer's step that calls the sampler, or the reverse. It is queued only once they are all between
// calls. Marks show that: first through the sources' queues, while targets serve as usual, and then through
// the targets'. Other callers' calls wait behind the marks, unless a rank that is still busy may be waiting
// on them.
class BarrierScheduler {
 public:
  BarrierScheduler(const CallTable& calls, Outbox& outbox) : calls_(&calls), outbox_(&outbox) {}

  [[nodiscard]] bool holds_any() const { return !held_.empty(); }
  [[nodiscard]] bool must_hold(const ActiveCall& call) const {
    if (call.route().is_unordered) return false;
    return call.kind() == CallKind::kPush || (holds_any() && (gate_before(call) || is_behind_held(call)));
  }
  // Whether a push waits for the worker to be between calls.
  [[nodiscard]] bool is_gated(WorkerId worker) const;
  void hold(const ActiveCall& call);
  // Has the calls dispatched that need be held no longer, in order.
  void release(const std::function<void(CallId)>& dispatch);

  void on_fed(const ActiveCall& call) { has_changed_ = has_changed_ || call.kind() == CallKind::kPush; }
  void on_mark(WorkerId from, CallId push);
  void on_dispatched(const ActiveCall& call);
  void on_retired(const ActiveCall& call);

  // Sends the worker its Stop, behind the calls that are held for it. Until then it is draining.
  void stop_after_held(WorkerId worker);
  [[nodiscard]] bool is_draining(WorkerId worker) const { return draining_.contains(worker); }
  void on_exit(WorkerId worker) { draining_.erase(worker); }

  // The pushes that wait for their callers' earlier calls.
  [[nodiscard]] auto early_pushes() const { return std::views::keys(earlier_calls_); }
  // Of a held call: the pushes that it is behind, and the calls that those, or it, wait for.
  [[nodiscard]] std::vector<CallId> calls_ahead_of(const ActiveCall& call) const;
  // Of each caller, its oldest call that can hold up its later ones.
  using Obstacles = std::unordered_map<WorkerId, CallId>;
  [[nodiscard]] Obstacles obstacles() const;
  // The first of calls_ahead_of(), without a search.
  [[nodiscard]] std::optional<CallId> first_ahead_of(const ActiveCall& call,
                                                     const Obstacles& obstacles) const;
  // The workers that have not reached the push's marks.
  [[nodiscard]] std::vector<WorkerId> missing_at_gate(CallId push) const;

 private:
  // Of a push that is due.
  struct Gate {
    std::map<WorkerId, std::size_t>
        marks{};              // for each worker that was sent some, how many have not come back
    std::size_t missing = 0;  // their sum

    [[nodiscard]] bool contains(WorkerId worker) const { return marks.contains(worker); }
    [[nodiscard]] bool is_clear() const { return missing == 0; }
  };

  void note_earlier_calls(const ActiveCall& push);
  void block_behind(const ActiveCall& call);
  [[nodiscard]] bool is_behind_held(const ActiveCall& call) const;
  [[nodiscard]] bool holds_call_for(WorkerId worker) const;
  [[nodiscard]] bool is_early(const ActiveCall& call) const;
  // Another caller's push that has marked one of the call's workers.
  [[nodiscard]] bool is_obstacle(const ActiveCall& call) const;
  [[nodiscard]] std::optional<CallId> gate_before(const ActiveCall& call) const;
  [[nodiscard]] std::unordered_set<WorkerId> awaited_workers() const;
  void mark(CallId push, WorkerId worker);
  void advance_gates();
  std::vector<CallId> take_due();

  const CallTable* calls_;
  Outbox* outbox_;
  std::vector<CallId> held_;
  std::set<std::pair<WorkerId, WorkerId>> blocked_;               // the worker and caller of each held call
  bool has_changed_ = false;                                      // so that one of them may be due
  std::unordered_map<CallId, std::size_t> earlier_calls_;         // how many a push still waits for, if any
  std::unordered_map<CallId, std::vector<CallId>> later_pushes_;  // those that wait for a call, if any
  std::vector<CallId> ungated_;                                   // pushes that need a gate and have none yet
  std::map<CallId, Gate> gates_;
  std::set<WorkerId> draining_;
};

}  // namespace shoal::rpc
