#include "shoal/rpc/sequencer.h"

#include <utility>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::rpc {
namespace {

std::shared_ptr<const Failure> stop_failure(const WorkerInfo& info, std::string text) {
  return std::make_shared<const Failure>(
      Failure{.cause = Failure::Cause::kStopped, .text = std::move(text), .rank = info.rank});
}

}  // namespace

Failure cancellation(const ActiveCall& call) {
  return {.cause = Failure::Cause::kCancelled, .text = call.title() + ", was cancelled"};
}

void Sequencer::handle(WorkerId from, ToSequencer message) {
  std::visit([&](auto& alternative) { on(from, std::move(alternative)); }, message);
  follow_up();
}

// What had to wait until the calls that it touches were no longer being worked on.
void Sequencer::follow_up() {
  do {
    if (!unbuilt_.empty()) end_unbuilt_meshes();
    barriers_.release([this](CallId id) { dispatch(calls_.at(id), true); });
    if (!pools_.has_news() && queues_.answers().empty()) continue;
    serve();
    barriers_.release([this](CallId id) { dispatch(calls_.at(id), true); });
  } while (!unbuilt_.empty() || pools_.has_news() || !queues_.answers().empty());
}

std::size_t Sequencer::replies_due(CallId call) const {
  const ActiveCall* active = calls_.find(call);
  return active == nullptr ? 1 : std::max<std::size_t>(1, active->remaining);
}

void Sequencer::validate(WorkerId from, const Submit& submit) {
  const Route& route = *submit.route;
  const auto is_sound = [&](const Target& target) {
    return registry_.knows(target.worker) && target.group < route.groups;
  };
  const bool is_for_queue = route.kind == CallKind::kPut || route.kind == CallKind::kTake;
  const bool is_for_pool = route.pool != 0 || route.kind == CallKind::kRequest;
  if (is_for_queue || is_for_pool || route.queue != 0) {
    const bool fits_pool =
        route.kind <= CallKind::kStream || (route.kind == CallKind::kRequest && !route.one_group);
    const bool is_known = is_for_queue ? queues_.knows(route.queue) && route.pool == 0 && submit.fed
                                       : pools_.knows(route.pool) && route.queue == 0 && fits_pool;
    if (caller_of(submit.call) != from || !is_known || !route.targets.empty() ||
        route.groups + route.sources > 0 || !submit.pieces.empty())
      throw Error("a call names a pool or a queue that this run does not have");
    return;
  }
  if (caller_of(submit.call) != from || route.targets.empty() || route.groups > route.targets.size() ||
      route.sources > route.targets.size() ||
      !(registry_.has_resolved(route) || std::ranges::all_of(route.targets, is_sound)) ||
      !std::ranges::all_of(route.needs, [this](WorkerId worker) { return registry_.knows(worker); }) ||
      (!submit.pieces.empty() && submit.pieces.size() != route.targets.size())) {
    throw Error("a call names workers that this run does not have");
  }
}

const Failure* Sequencer::refusal_among(const Route& route, std::optional<std::uint32_t> group,
                                        bool was_held) {
  if (registry_.all_take_calls(route)) return nullptr;
  for (const Target& target : route.targets) {
    if (was_held && barriers_.is_draining(target.worker)) continue;
    const auto& refusal = registry_[target.worker].refusal;
    if (refusal && group.value_or(target.group) == target.group) return refusal.get();
  }
  return nullptr;
}

void Sequencer::on(WorkerId from, Submit message) {
  validate(from, message);
  ActiveCall& call = calls_.add(std::move(message));
  call.tick = ticks_;
  if (call.route().targets.empty()) {
    submit_for_serving(call);
    return;
  }
  if (call.kind() == CallKind::kConstructor) replace_workers(call.route());
  call.submit.route = registry_.resolve(std::move(call.submit.route));
  // A call that is sure to be refused need not wait for that.
  if (barriers_.must_hold(call) &&
      (call.route().one_group || refusal_among(call.route(), {}, false) == nullptr)) {
    barriers_.hold(call);
  } else {
    dispatch(call, false);
  }
}

void Sequencer::dispatch(ActiveCall& call, bool was_held) {
  const Route& route = call.route();
  std::optional<std::uint32_t> group;
  if (route.one_group) group = registry_.pick_group(route, call.caller());
  if (const Failure* refusal = refusal_among(route, group, was_held)) {
    // A new call to a mesh that was stopped is lost work, unless its caller is on its way out too.
    const WorkerId caller = call.caller();
    if (refusal->cause == Failure::Cause::kStopped &&
        (was_held || is_closing_ || (caller != kDriver && registry_[caller].refusal)))
      call.forgiven = true;
    drop(call, *refusal);
    return;
  }
  invoke(call, route.targets, group);
}

void Sequencer::invoke(ActiveCall& call, const std::vector<Target>& targets,
                       std::optional<std::uint32_t> group) {
  Submit& submit = call.submit;
  const Route& route = *submit.route;
  bool holds_up_pool = false;
  call.place = ++dispatched_;
  call.results.resize(group ? 1 : route.groups);
  call.ranks.reserve(group ? targets.size() / std::max(1U, route.groups) : targets.size());
  std::vector<Blobs> pieces;
  for (std::size_t index = 0; index < targets.size(); ++index) {
    const Target& target = targets[index];
    holds_up_pool = holds_up_pool || pools_.member_of(target.worker) != nullptr;
    if (group && *group != target.group) continue;
    WorkerLoad& load = registry_.load_of(target.worker);
    ++load.calls;
    ++load.blocking;
    if (!submit.pieces.empty()) pieces.push_back(std::move(submit.pieces[index]));
    call.ranks.push_back({target});
  }
  call.remaining = call.ranks.size();
  outbox_->invoke({.call = submit.call,
                   .parent = submit.parent,
                   .kind = route.kind,
                   .method = route.method,
                   .alone = call.remaining == 1 && !constructs(route.kind),
                   .fed = submit.fed,
                   .deadline_ns = route.deadline_ns,
                   .sent_ns = submit.sent_ns,
                   .guest = route.guest,
                   .is_pools = call.is_pools(),
                   .holds_up_pool = holds_up_pool,
                   .arguments = submit.arguments,
                   .inputs = submit.inputs},
                  call.ranks, std::move(pieces));
  // Until a pool's call has started, another member may come to need them.
  if (!call.is_pools()) {
    submit.arguments = {};
    submit.pieces.clear();
    submit.inputs.clear();
  }
  calls_.note_change(call);
  barriers_.on_dispatched(call);
}

void Sequencer::send_to_ranks(const ActiveCall& call, const FromSequencer& message) {
  for (const WorkerId worker : call.missing()) outbox_->send(worker, message);
}

void Sequencer::on(WorkerId /*from*/, Feed message) {
  ActiveCall* call = calls_.find(message.call);
  if (call == nullptr) {
    queues_.on_end_of(message.call, false);
    return;
  }
  call->submit.fed = true;
  if (call->is_held()) {
    call->submit.inputs = std::move(message.inputs);
    if (call->is_pools()) pools_.on_fed(*call);
    barriers_.on_fed(*call);
  } else {
    send_to_ranks(*call, std::move(message));
  }
}

ActiveCall* Sequencer::finish_rank(WorkerId from, CallId id, std::uint32_t call_rank) {
  ActiveCall* call = calls_.find(id);
  return call != nullptr && finish_rank(from, *call, call_rank) ? call : nullptr;
}

bool Sequencer::finish_rank(WorkerId from, ActiveCall& call, std::uint32_t call_rank) {
  if (call_rank >= call.ranks.size() || call.ranks[call_rank].worker != from)
    throw Error("a reply has the wrong rank");
  if (std::exchange(call.ranks[call_rank].done, true)) return false;
  --call.remaining;
  --registry_.load_of(from).calls;
  unblock(call.ranks[call_rank]);
  return true;
}

void Sequencer::unblock(ActiveCall::Rank& rank) {
  if (std::exchange(rank.blocks, false) && --registry_.load_of(rank.worker).blocking == 0)
    pools_.on_change(rank.worker);
}

void Sequencer::on(WorkerId from, Suspended message) {
  ActiveCall* call = calls_.find(message.call);
  if (call == nullptr) return;
  if (message.call_rank >= call->ranks.size() || call->ranks[message.call_rank].worker != from)
    throw Error("a reply has the wrong rank");
  call->started = call->is_async = true;
  unblock(call->ranks[message.call_rank]);
  if (call->is_closing && call->kind() == CallKind::kMethod) cancel_running(*call);
}

void Sequencer::on(WorkerId from, Mark message) {
  if (message.call != 0) {
    barriers_.on_mark(from, message.call);
  } else if (std::uint32_t& blocking = registry_.load_of(from).blocking; blocking > 0) {
    --blocking;
    pools_.on_change(from);
  }
}

void Sequencer::on(WorkerId from, const Returned& message) {
  take_results({.call = message.call, .worker = from, .call_rank = message.call_rank, .count = 1},
               {&message.value, 1});
}

void Sequencer::on_results(const RankRow& row, std::span<const Blob> values) {
  take_results(row, values);
  follow_up();
}

void Sequencer::take_results(const RankRow& row, std::span<const Blob> values) {
  ActiveCall* call = calls_.find(row.call);
  if (call == nullptr) return;
  const std::size_t remaining = call->remaining;
  for (std::uint32_t index = 0; index < row.count; ++index) {
    const WorkerId from = row.worker + index;
    if (!finish_rank(from, *call, row.call_rank + index)) continue;
    if (call->kind() == CallKind::kConstructor) {
      registry_[from].is_built = true;
      pools_.on_change(from);
    }
    const Blob& value = values[values.size() == 1 ? 0 : index];
    if (const Target& target = call->ranks[row.call_rank + index];
        target.answers && !value.empty() && !call->has_failed())
      call->results[call->route().one_group ? 0 : target.group] = value;
  }
  if (call->remaining == remaining) return;
  call->started = true;
  retire_if_over(*call);
}

void Sequencer::on(WorkerId from, Raised message) {
  ActiveCall* call = finish_rank(from, message.call, message.call_rank);
  if (call == nullptr) return;
  call->started = true;
  if (!is_replaced_in(*call, from)) failures_.on_error(*call, from, std::move(message));
  retire_if_over(*call);
}

void Sequencer::retire_if_over(ActiveCall& call) {
  if (call.remaining > 0 || (call.is_suspect() && !call.route().needs.empty())) return;  // until it is probed
  if (call.is_suspect()) fail(call, failures_.blame_first_error(call));
  if (call.is_sound())
    outbox_->send(call.caller(), Finished{.call = call.id(), .results = std::move(call.results)});
  retire(call);
}

void Sequencer::retire(ActiveCall& call) {
  barriers_.on_retired(call);
  if (call.is_pools()) pools_.on_retired(call);
  if (call.is_at_queue()) queues_.on_retired(call);
  queues_.on_end_of(call.id(), !call.is_held());
  if (!call.is_sound()) failures_.forget(call.id());
  calls_.remove(call.id());
}

void Sequencer::on(WorkerId from, Cancel message) {
  using Ballot = ActiveCall::Ballot;
  ActiveCall* call = calls_.find(message.call);
  if (call == nullptr && caller_of(message.call) == from) queues_.give_back(message.call);
  if (call == nullptr || call->has_failed() || call->kind() == CallKind::kRequest) {
    outbox_->send(from, CancelRefused{message.call});
  } else if (call->started) {
    if (!message.running || !cancel_running(*call)) outbox_->send(from, CancelRefused{message.call});
  } else if (call->is_held() || !call->submit.fed) {
    drop(*call, cancellation(*call));
  } else {
    open_ballot(*call, message.running ? Ballot::kCancelRunning : Ballot::kCancel);
  }
}

// One that is open already serves the stronger purpose of the two.
void Sequencer::open_ballot(ActiveCall& call, ActiveCall::Ballot ballot) {
  call.ballot = std::max(call.ballot, ballot);
  if (call.votes_missing > 0) return;
  call.votes_missing = call.ranks.size();
  send_to_ranks(call, Hold{call.id()});
}

void Sequencer::on(WorkerId /*from*/, Vote message) {
  using Ballot = ActiveCall::Ballot;
  ActiveCall* call = calls_.find(message.call);
  if (call == nullptr || call->votes_missing == 0) return;
  if (!message.held) {
    const Ballot ballot = std::exchange(call->ballot, Ballot::kNone);
    call->votes_missing = 0;
    send_to_ranks(*call, Release{message.call});
    note_started(*call);
    if (ballot == Ballot::kCancel || (ballot == Ballot::kCancelRunning && !cancel_running(*call)))
      outbox_->send(call->caller(), CancelRefused{message.call});
  } else if (--call->votes_missing > 0) {
    return;
  } else if (call->ballot == Ballot::kRecall) {
    // Whatever keeps these workers from starting calls has ended when they reach the mark.
    send_to_ranks(*call, Mark{});
    for (const WorkerId worker : call->missing()) ++registry_.load_of(worker).blocking;
    give_back_to_pool(*call);
  } else {
    drop(*call, cancellation(*call));
  }
}

bool Sequencer::cancel_running(ActiveCall& call) {
  if (call.kind() != CallKind::kMethod || !call.is_sound()) return false;
  call.is_closing = true;
  if (!call.is_async && !call.is_pools()) return false;
  failures_.hush(call);
  fail(call, {.cause = Failure::Cause::kCancelled, .text = call.title() + ", was cancelled as it ran"});
  send_to_ranks(call, Resume{.call = call.id(), .items = 0});
  if (call.is_pools()) pools_.on_cancelled(call);
  return true;
}

void Sequencer::on(WorkerId /*from*/, Yielded message) {
  const ActiveCall* call = calls_.find(message.call);
  if (call != nullptr && !call->has_failed()) outbox_->send(call->caller(), std::move(message));
}

void Sequencer::on(WorkerId /*from*/, Resume message) {
  ActiveCall* call = calls_.find(message.call);
  if (call == nullptr) return;
  if (call->is_held() || !call->submit.fed) {
    drop(*call, cancellation(*call));
  } else {
    call->is_closing = call->is_closing || message.items == 0;
    send_to_ranks(*call, message);
  }
}

void Sequencer::on(WorkerId /*from*/, Abandon message) {
  if (message.forgives) failures_.unread().forgive(message.call);
  if (ActiveCall* call = calls_.find(message.call)) {
    call->abandoned = true;
    call->forgiven = call->forgiven || message.forgives;
  }
}

void Sequencer::on(WorkerId from, const Explain& message) {
  const ActiveCall* call = calls_.find(message.about);
  answer(from, message.call, Blob(call ? inspector().explain(*call) : ""));
}

void Sequencer::on(WorkerId from, const FindChannel& message) {
  const OpenChannel& channel = registry_.channel(message.channel);
  answer(from, message.call,
         Blob(concat(channel.version, " ", registry_.replacements(), " ", channel.failed_series)));
}

void Sequencer::answer(WorkerId to, CallId question, Blob answer) {
  outbox_->send(to, Finished{.call = question, .results = {std::move(answer)}});
}

void Sequencer::on_probed(CallId call) {
  ActiveCall* active = calls_.find(call);
  if (active == nullptr || !active->is_suspect()) return;
  fail(*active, failures_.blame_first_error(*active));
  retire_if_over(*active);
  follow_up();
}

void Sequencer::give_up_probes() {
  // With the agent gone, a worker that a call needs is about to be known for dead too.
  const auto has_ended = [this](WorkerId worker) { return registry_[worker].refusal != nullptr; };
  const auto is_due = [&](const ActiveCall& call) {
    const std::vector<WorkerId>& needs = call.route().needs;
    return call.is_suspect() && (needs.empty() || std::ranges::any_of(needs, has_ended));
  };
  for (const CallId id : calls_.select(is_due, &ActiveCall::number)) on_probed(id);
}

void Sequencer::fail(ActiveCall& call, const Failure& failure) {
  if (call.has_failed()) return;
  call.state = ActiveCall::State::kFailed;
  call.results.clear();
  if (std::exchange(call.votes_missing, 0) > 0) send_to_ranks(call, Release{call.id()});
  if (call.kind() == CallKind::kStream || call.route().sources > 0)
    send_to_ranks(call, Resume{.call = call.id(), .items = 0});
  tell_failure(call, failure, true);
}

void Sequencer::drop(ActiveCall& call, const Failure& failure) {
  withdraw(call);
  if (!call.has_failed()) tell_failure(call, failure, false);
  queues_.on_end_of(call.id(), call.started);
  retire(call);
}

void Sequencer::withdraw(ActiveCall& call) {
  send_to_ranks(call, Drop{call.id()});
  for (ActiveCall::Rank& rank : call.ranks) {
    if (!rank.done) --registry_.load_of(rank.worker).calls;
    unblock(rank);
  }
}

void Sequencer::tell_failure(const ActiveCall& call, const Failure& failure, bool started) {
  failures_.tell_caller(call, failure, started);
  if (call.kind() != CallKind::kConstructor) return;
  const std::string& mesh = registry_[call.route().targets.front().worker].mesh;
  const Failure never_ran{.cause = Failure::Cause::kStopped,
                          .text = concat("the constructor of mesh '", mesh, "' never ran; ready() says why")};
  const bool was_cancelled = failure.cause == Failure::Cause::kCancelled;
  unbuilt_.emplace_back(call.submit.route,
                        std::make_shared<const Failure>(was_cancelled ? never_ran : failure));
}

// A mesh that lacks an actor is of no use, and its other ranks may be stuck in a rendezvous. A pool's members
// do without each other.
void Sequencer::end_unbuilt_meshes() {
  for (const auto& [route, refusal] : std::exchange(unbuilt_, {})) {
    std::vector<WorkerId> workers = transformed(route->targets, &Target::worker);
    std::erase_if(workers, [this](WorkerId id) { return registry_[id].is_built && pools_.member_of(id); });
    for (const WorkerId worker : workers) {
      stop(worker, refusal, refusal->text);
      registry_.refuse(worker, refusal);
    }
    for (const WorkerId worker : workers) fail_calls_on(worker);
  }
}

void Sequencer::stop(WorkerId worker) {
  const WorkerInfo& info = registry_[worker];
  stop(worker, stop_failure(info, concat("mesh '", info.mesh, "' was stopped")), "");
  follow_up();
}

void Sequencer::stop(WorkerId worker, std::shared_ptr<const Failure> refusal, const std::string& reason) {
  if (registry_[worker].refusal) return;
  registry_.refuse(worker, std::move(refusal));
  outbox_->end(worker, reason);
  barriers_.stop_after_held(worker);
  pools_.on_change(worker);
}

// In one step with the constructor, so that no call reaches a new worker ahead of it.
void Sequencer::replace_workers(const Route& constructor) {
  for (const Target& target : constructor.targets) {
    const WorkerId old = registry_.put_in_place(target.worker);
    if (old != target.worker)
      stop(old, stop_failure(registry_[old], registry_[old].label() + " was restarted"),
           "replaced by a restart");
  }
}

// Its successor has a constructor of its own, so the ranks that share this one can do without it.
bool Sequencer::is_replaced_in(const ActiveCall& call, WorkerId worker) {
  return constructs(call.kind()) && registry_.latest(worker) != worker;
}

void Sequencer::on_exit(WorkerId worker, const Exit& exit) {
  barriers_.on_exit(worker);
  // Until the calls on it are dealt with, its pool must not see it as free.
  ++registry_.load_of(worker).blocking;
  const PoolScheduler::Member* member = pools_.member_of(worker);
  // Such deaths are expected, and its word that it has read an error may never have come.
  if (exit.host_lost || (member != nullptr && !registry_[worker].was_stopped())) forgive_calls_of(worker);
  if (member != nullptr && !exit.host_lost) take_back_unstarted(worker, *member);
  failures_.on_exit(worker, exit);
  fail_calls_on(worker, exit.overran);
  // Its own calls go on, but for those that only it could feed or read.
  std::vector<CallId> orphans = calls_.calls_of(worker);
  std::erase_if(orphans, [this](CallId id) {
    const ActiveCall& call = calls_.at(id);
    return call.submit.fed && call.kind() != CallKind::kStream && call.kind() != CallKind::kTake;
  });
  // The newest first, since dropping a take may let the one behind it be served.
  for (const CallId id : std::views::reverse(orphans)) on(worker, Resume{.call = id, .items = 0});
  queues_.on_exit(worker, exit.host_lost);
  registry_[worker].has_exited = true;
  pools_.on_change(worker);
  follow_up();
}

void Sequencer::forgive_calls_of(WorkerId caller) {
  failures_.unread().forgive_calls_of(caller);
  for (const CallId id : calls_.calls_of(caller)) calls_.at(id).forgiven = true;
}

// The other ranks still run what is queued on them: some may have begun, and wait for the rest.
void Sequencer::fail_calls_on(WorkerId worker, CallId overran) {
  const WorkerInfo& info = registry_[worker];
  const bool was_restarted = registry_.latest(worker) != worker;
  for (const auto& [id, call_rank] : calls_.calls_on(worker)) {
    ActiveCall& call = calls_.at(id);
    // A stop has waited for its calls, or was told not to. A restart waits for nothing, so what it cuts short
    // is lost.
    const bool is_lost = was_restarted && calls_.is_wanted(call) && !constructs(call.kind());
    if (info.was_stopped() && !call.is_suspect() && !is_lost) call.forgiven = true;
    const bool is_replaced = is_replaced_in(call, worker);
    if (call.is_held() || (!call.submit.fed && !is_replaced)) {
      drop(call, *info.refusal);
      continue;
    }
    finish_rank(worker, id, call_rank);
    if (!is_replaced && !(call.is_suspect() && info.was_stopped())) {
      failures_.blame_worker(call, worker);
      Failure failure = *info.refusal;
      if (id == overran && call.is_pools()) {
        failure.cause = Failure::Cause::kOverran;
        failure.ends_worker = kDriver;  // the member's other calls have another error
      }
      fail(call, failure);
    }
    retire_if_over(call);
  }
}

}  // namespace shoal::rpc
