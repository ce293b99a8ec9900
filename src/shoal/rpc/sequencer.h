#pragma once

#include "shoal/base/noncopyable.h"
#include "shoal/rpc/barrier_scheduler.h"
#include "shoal/rpc/call_inspector.h"
#include "shoal/rpc/failure_tracker.h"

namespace shoal::rpc {

Failure cancellation(const ActiveCall& call);

// Puts the calls of every process of a run into one order, and gathers the ranks' replies.
//
// It queues a call on all its ranks in one step, and links keep order, so ranks that share calls see them
// in the same order. It reads no clock, and does no I/O but to print. One thread at a time.
//
// sequencer.cpp has the way of a call, and sequencer_serving.cpp what pools and queues add to it.
class Sequencer : NonCopyable {
 public:
  Sequencer(Outbox& outbox, std::string host) : outbox_(&outbox) {
    registry_.add_host(kDriversHost, std::move(host));
  }

  // Throws an Error if the message makes no sense.
  void handle(WorkerId from, ToSequencer message);
  // As handle() of a Returned from each. There is a value for each, or one that stands for all.
  void on_results(const RankRow& row, std::span<const Blob> values);
  void on_probed(CallId call);
  // For when no probe will ever be answered.
  void give_up_probes();
  void on_exit(WorkerId worker, const Exit& exit);
  // The worker takes no new calls, and ends after those it has.
  void stop(WorkerId worker);
  // From here on, a call that finds its mesh stopped is left over from the run's end, and no lost work.
  void note_closing();
  void on_host_leaving(HostId host) { queues_.on_host_leaving(host); }
  // Before the exits of its workers.
  void on_host_lost(HostId host);

  // Runs `change` on the PoolScheduler, and then whatever follows from it.
  template <class Change>
  void change_pools(const Change& change) {
    change(pools_);
    follow_up();
  }
  QueueId open_queue(std::string name, std::uint64_t items, std::uint64_t bytes) {
    return queues_.open(std::move(name), items, bytes);
  }
  void close_queues();
  // Calls that wait fail with the refusal. If that is a cancellation, so do those that run.
  void close_pool(PoolId pool, const Failure& refusal);
  // For the supervisor, to a request.
  void give(Answer answer);

  // While this is true, tick() is due every limits::kTick.
  [[nodiscard]] bool wants_ticks() const {
    return pools_.wants_ticks() || queues_.wants_ticks() || failures_.wants_ticks() || barriers_.holds_any();
  }
  void tick();

  // How many replies the call lacks; at least 1.
  [[nodiscard]] std::size_t replies_due(CallId call) const;
  // True while a reply may let held calls go.
  [[nodiscard]] bool eager() const { return barriers_.holds_any() || pools_.has_waiting(); }

  Registry& registry() { return registry_; }
  [[nodiscard]] const CallTable& calls() const { return calls_; }
  CallInspector inspector() { return {calls_, barriers_, pools_, queues_, registry_}; }
  const UnreadErrors& unread_errors() { return failures_.unread(); }

 private:
  void on(WorkerId from, Submit message);
  void on(WorkerId from, Feed message);
  void on(WorkerId from, Cancel message);
  void on(WorkerId from, Resume message);
  void on(WorkerId from, Abandon message);
  void on(WorkerId from, const Returned& message);
  void on(WorkerId from, Raised message);
  void on(WorkerId from, Yielded message);
  void on(WorkerId from, Vote message);
  void on(WorkerId from, const Explain& message);
  void on(WorkerId from, const FindChannel& message);
  void on(WorkerId from, const FindMesh& message) {
    answer(from, message.call, registry_.find(message.name));
  }
  void on(WorkerId from, Mark message);
  void on(WorkerId from, Started message);
  void on(WorkerId from, Suspended message);
  void on(WorkerId from, KeepItems message);
  void on(WorkerId from, CloseQueue message);
  void on(WorkerId from, const ReleaseKey& message);
  void on(WorkerId from, const Count& message);
  void on(WorkerId /*from*/, const ErrorRead& message) { failures_.unread().on(message); }
  void on(WorkerId /*from*/, NoteChannel message) { registry_.on(std::move(message)); }
  void answer(WorkerId to, CallId question, Blob answer);
  void follow_up();

  void validate(WorkerId from, const Submit& submit);
  const Failure* refusal_among(const Route& route, std::optional<std::uint32_t> group, bool was_held);
  void dispatch(ActiveCall& call, bool was_held);
  void invoke(ActiveCall& call, const std::vector<Target>& targets, std::optional<std::uint32_t> group);
  void send_to_ranks(const ActiveCall& call, const FromSequencer& message);
  // The call, now without that rank. Null if the call was dropped.
  ActiveCall* finish_rank(WorkerId from, CallId id, std::uint32_t call_rank);
  // False if it had finished before.
  bool finish_rank(WorkerId from, ActiveCall& call, std::uint32_t call_rank);
  void take_results(const RankRow& row, std::span<const Blob> values);
  void unblock(ActiveCall::Rank& rank);
  void note_started(ActiveCall& call);
  void retire_if_over(ActiveCall& call);
  void retire(ActiveCall& call);

  void fail(ActiveCall& call, const Failure& failure);
  // For a call that no rank has started.
  void drop(ActiveCall& call, const Failure& failure);
  void withdraw(ActiveCall& call);
  void tell_failure(const ActiveCall& call, const Failure& failure, bool started);
  void open_ballot(ActiveCall& call, ActiveCall::Ballot ballot);
  // False if it cannot be ended.
  bool cancel_running(ActiveCall& call);

  void submit_for_serving(ActiveCall& call);
  void serve();
  void carry_out(const PoolScheduler::Order& order);
  void finish(Answer answer);
  void give_back_to_pool(ActiveCall& call);
  void take_back_unstarted(WorkerId worker, const PoolScheduler::Member& member);
  void report_long_pushes();

  void stop(WorkerId worker, std::shared_ptr<const Failure> refusal, const std::string& reason);
  void replace_workers(const Route& constructor);
  bool is_replaced_in(const ActiveCall& call, WorkerId worker);
  void end_unbuilt_meshes();
  void forgive_calls_of(WorkerId caller);
  void fail_calls_on(WorkerId worker, CallId overran = 0);

  Outbox* outbox_;
  Registry registry_;
  CallTable calls_;
  BarrierScheduler barriers_{calls_, *outbox_};
  FailureTracker failures_{calls_, registry_, *outbox_};
  PoolScheduler pools_{calls_, registry_, barriers_, *outbox_};
  QueueTable queues_{calls_, registry_, failures_.unread()};
  std::vector<std::pair<std::shared_ptr<const Route>, std::shared_ptr<const Failure>>> unbuilt_;
  bool is_closing_ = false;
  std::uint64_t dispatched_ = 0;
  std::uint64_t ticks_ = 0;
};

}  // namespace shoal::rpc
