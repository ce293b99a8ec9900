// The sequencer's part in pools and queues: it carries out what the PoolScheduler and the QueueTable decide.
#include <utility>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/rpc/sequencer.h"
#include "shoal/sys/report.h"

namespace shoal::rpc {

void Sequencer::submit_for_serving(ActiveCall& call) {
  const Route& route = call.route();
  if (call.is_at_queue()) {
    queues_.add(call);
  } else if (call.is_pools()) {
    pools_.add(call);
  } else if (const auto& refusal = pools_[route.pool].refusal) {
    drop(call, *refusal);
  } else if (call.kind() == CallKind::kRequest) {
    outbox_->tell_supervisor({.kind = PoolEvent::Kind::kRequest,
                              .pool = route.pool,
                              .call = call.id(),
                              .arguments = std::move(call.submit.arguments)});
  } else {
    if (call.kind() == CallKind::kMethod) pools_.add_call_to_all(call);
    call.submit.route = pools_.to_each_member(route);
    if (call.route().targets.empty()) {
      finish({.call = call.id()});
    } else if (barriers_.must_hold(call)) {
      barriers_.hold(call);
    } else {
      dispatch(call, false);
    }
  }
}

void Sequencer::serve() {
  while (const auto order = pools_.next_order()) carry_out(*order);
  for (std::deque<Answer>& answers = queues_.answers(); !answers.empty();) {
    Answer answer = std::move(answers.front());
    answers.pop_front();
    finish(std::move(answer));
  }
}

void Sequencer::carry_out(const PoolScheduler::Order& order) {
  using Kind = PoolScheduler::Order::Kind;
  if (order.kind == Kind::kStop || order.kind == Kind::kKill) {
    for (const Target& rank : order.member->ranks) {
      if (order.kind == Kind::kStop) {
        stop(rank.worker, order.failure, order.failure->text);
      } else if (!registry_[rank.worker].refusal) {
        registry_.refuse(rank.worker, order.failure);
        outbox_->kill(rank.worker, order.failure->text.substr(0, order.failure->text.find('\n')));
      }
    }
    return;
  }
  ActiveCall* call = calls_.find(order.call);
  if (call == nullptr) return;
  if (order.kind == Kind::kDispatch) {
    invoke(*call, order.member->ranks, 0);
    pools_.on_change(order.member->ranks.front().worker);
  } else if (order.kind == Kind::kRecall) {
    open_ballot(*call, ActiveCall::Ballot::kRecall);
  } else {
    drop(*call, *order.failure);
  }
}

void Sequencer::finish(Answer answer) {
  ActiveCall* call = calls_.find(answer.call);
  if (call == nullptr) return;
  if (answer.failure) {
    drop(*call, *answer.failure);
  } else {
    outbox_->send(call->caller(), Finished{.call = answer.call, .results = std::move(answer.results)});
    retire(*call);
  }
}

void Sequencer::give(Answer answer) {
  finish(std::move(answer));
  follow_up();
}

// Pools

void Sequencer::on(WorkerId /*from*/, Started message) {
  ActiveCall* call = calls_.find(message.call);
  if (call == nullptr || !call->is_pools() || call->is_held()) return;
  if (message.is_async && !std::exchange(call->is_async, true)) pools_.on_async(*call);
  note_started(*call);
}

void Sequencer::note_started(ActiveCall& call) {
  call.started = true;
  call.submit.arguments = {};
  call.submit.inputs.clear();
  if (const WorkerId lost = std::exchange(call.lost_rank, kDriver); lost != kDriver) {
    failures_.blame_worker(call, lost);
    fail(call, *registry_[lost].refusal);
  }
}

// None of its ranks has started it, and none will.
void Sequencer::give_back_to_pool(ActiveCall& call) {
  if (call.is_closing || call.ballot >= ActiveCall::Ballot::kCancel) {
    drop(call, cancellation(call));
    return;
  }
  withdraw(call);
  call.ranks.clear();
  call.remaining = call.votes_missing = 0;
  call.ballot = ActiveCall::Ballot::kNone;
  call.lost_rank = kDriver;
  pools_.take_back(call);
}

// A worker's frames come before its exit, unless its host was lost with some on their way.
void Sequencer::take_back_unstarted(WorkerId worker, const PoolScheduler::Member& member) {
  ActiveCall* call = calls_.find(member.last_call);
  if (call == nullptr || call->started || !call->is_sound()) return;
  const auto rank = std::ranges::find(call->ranks, worker, &Target::worker);
  if (rank == call->ranks.end()) return;
  finish_rank(worker, call->id(), static_cast<std::uint32_t>(rank - call->ranks.begin()));
  call->lost_rank = worker;
  if (call->remaining == 0) give_back_to_pool(*call);
}

void Sequencer::on(WorkerId /*from*/, const ReleaseKey& message) {
  if (pools_.knows(message.pool)) pools_.release_key(message.pool, message.key);
}

void Sequencer::close_pool(PoolId pool, const Failure& refusal) {
  pools_.close(pool, refusal);
  serve();
  const auto is_its = [pool](const ActiveCall& call) { return call.route().pool == pool; };
  for (const CallId id : calls_.select(is_its, &ActiveCall::number)) {
    ActiveCall& call = calls_.at(id);
    if (call.is_held()) {
      drop(call, refusal);
    } else if (refusal.cause == Failure::Cause::kCancelled && call.is_sound()) {
      failures_.hush(call);
      fail(call, refusal);
      send_to_ranks(call, Resume{.call = id, .items = 0});
    }
  }
  follow_up();
}

// Queues

void Sequencer::on(WorkerId from, KeepItems message) {
  if (caller_of(message.call) != from) return;
  if (message.unless_dropped == 0) {
    queues_.keep(message.call);
  } else {
    queues_.note_fed(message.call, message.unless_dropped);
  }
}

void Sequencer::on(WorkerId /*from*/, CloseQueue message) {
  if (queues_.knows(message.queue)) queues_.close(message.queue);
}

void Sequencer::close_queues() {
  failures_.note_queues_closed();
  queues_.close_all();
  follow_up();
}

void Sequencer::on_host_lost(HostId host) {
  queues_.on_host_lost(host);
  follow_up();
}

// Both

void Sequencer::on(WorkerId from, const Count& message) {
  const bool is_of_pool = message.what == Count::What::kMembers;
  if (!(is_of_pool ? pools_.knows(message.of) : queues_.knows(message.of)))
    throw Error("a question names a pool or a queue that this run does not have");
  std::uint64_t count = 0;
  if (is_of_pool) {
    count = pools_[message.of].size;
  } else {
    count = message.what == Count::What::kItems ? queues_[message.of].items.size()
                                                : queues_.count_lost(message.of);
  }
  answer(from, message.call, Blob(std::to_string(count)));
}

void Sequencer::note_closing() {
  is_closing_ = true;
  close_queues();
  for (PoolId pool = 1; pools_.knows(pool); ++pool) {
    close_pool(pool, {.cause = Failure::Cause::kCancelled,
                      .text = concat("pool '", pools_[pool].name, "' has ended with its run")});
  }
}

void Sequencer::tick() {
  ++ticks_;
  pools_.tick(ticks_);
  queues_.tick(ticks_);
  failures_.tick();
  report_long_pushes();
  follow_up();
}

void Sequencer::report_long_pushes() {
  for (const CallId id : barriers_.early_pushes()) {
    const ActiveCall* push = calls_.find(id);
    if (push == nullptr || (ticks_ - push->tick) * limits::kTick != limits::kQuietWait) continue;
    if (const std::string text = inspector().explain_wait_for_async_calls(*push); !text.empty())
      sys::report(text);
  }
}

}  // namespace shoal::rpc
