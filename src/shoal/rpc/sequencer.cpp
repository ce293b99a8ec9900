// The life of a call that goes well, or is cancelled. sequencer_faults.cpp has its failures,
// sequencer_gates.cpp a push's wait for its turn, sequencer_survey.cpp what is said about it while it takes
// long, and sequencer_ending.cpp what it means to the end of a mesh or a run.
#include "shoal/rpc/sequencer.h"

#include <algorithm>
#include <unordered_set>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::rpc {
namespace {

Failure cancellation(const Submit& submit) {
  return {.cause = Failure::Cause::kCancelled, .text = call_title(submit) + ", was cancelled"};
}

}  // namespace

void Sequencer::handle(WorkerId from, ToSequencer message) {
  std::visit([&](auto& alternative) { on(from, std::move(alternative)); }, message);
  follow_up();
}

// What had to wait until the calls that it touches were no longer being worked on.
void Sequencer::follow_up() {
  do {
    if (!unbuilt_.empty()) end_unbuilt_meshes();
    release_held();
  } while (!unbuilt_.empty());
}

Sequencer::ActiveCall* Sequencer::find(CallId call) {
  const auto found = calls_.find(call);
  return found == calls_.end() ? nullptr : &found->second;
}

std::size_t Sequencer::replies_due(CallId call) const {
  const auto found = calls_.find(call);
  return found == calls_.end() ? 1 : std::max<std::size_t>(1, found->second.remaining);
}

void Sequencer::validate(WorkerId from, const Submit& submit) {
  const Route& route = *submit.route;
  const auto is_sound = [&](const Target& target) {
    return registry_.knows(target.worker) && target.group < route.groups;
  };
  if (caller_of(submit.call) != from || route.targets.empty() || route.groups > route.targets.size() ||
      route.sources > route.targets.size() || !std::ranges::all_of(route.targets, is_sound) ||
      (!submit.pieces.empty() && submit.pieces.size() != route.targets.size())) {
    throw Error("a call names workers that this run does not have");
  }
}

const Failure* Sequencer::refusal_among(const Route& route, std::optional<std::uint32_t> group,
                                        bool was_held) {
  for (const Target& target : route.targets) {
    if (was_held && draining_.contains(target.worker)) continue;
    const auto& refusal = registry_[target.worker].refusal;
    if (refusal && group.value_or(target.group) == target.group) return refusal.get();
  }
  return nullptr;
}

void Sequencer::on(WorkerId from, Submit message) {
  validate(from, message);
  ActiveCall& call = calls_[message.call];
  call.submit = std::move(message);
  call.root = call.number = ++submitted_;
  if (const ActiveCall* parent = from == kDriver ? nullptr : find(call.submit.parent))
    call.root = parent->root;
  if (call.submit.route->kind == CallKind::kConstructor) replace_workers(*call.submit.route);
  call.submit.route = registry_.resolve(std::move(call.submit.route));
  const Route& route = *call.submit.route;
  const bool is_push = route.kind == CallKind::kPush;
  const bool is_refused =
      (is_push || eager()) && !route.one_group && refusal_among(route, {}, false) != nullptr;
  const bool is_gated = !gates_.empty() && gate_before(call);
  if (!is_refused && (is_push || is_gated || pending_.is_in_the_way_of(call.submit.call, route))) {
    pending_.add(call.submit.call, call.submit.route);
    if (is_push) note_earlier_calls(call);
    if (is_push && route.sources > 0) ungated_.push_back(call.submit.call);
    pending_changed_ = pending_changed_ || (is_gated && from != kDriver);
  } else {
    dispatch(call, false);
  }
}

// A place in the queue would not be enough, since async methods overlap. Streams wait on their reader, who
// may be waiting for this push.
void Sequencer::note_earlier_calls(ActiveCall& push) {
  std::unordered_set<WorkerId> workers;
  for (const Target& target : push.submit.route->targets) workers.insert(target.worker);
  for (auto& [id, call] : calls_) {
    const Route& route = *call.submit.route;
    if (&call == &push || caller_of(id) != caller_of(push.submit.call) || route.kind == CallKind::kStream)
      continue;
    if (push.submit.route->awaits_only_pushes && route.kind != CallKind::kPush) continue;
    const bool overlaps =
        call.ranks.empty()
            ? std::ranges::any_of(route.targets,
                                  [&](const Target& target) { return workers.contains(target.worker); })
            : std::ranges::any_of(call.ranks,
                                  [&](const CallRank& rank) { return workers.contains(rank.target.worker); });
    if (overlaps) {
      call.later_pushes.push_back(push.submit.call);
      ++push.earlier_calls;
    }
  }
  pending_changed_ = true;
}

void Sequencer::release_held() {
  std::unordered_set<WorkerId> awaited;
  const auto state_of = [&](CallId id) {
    const ActiveCall* call = find(id);
    if (call == nullptr) return PendingCalls::State::kEnded;
    bool early = is_early(*call) || (gate_before(*call) && !awaited.contains(caller_of(id)));
    if (call->submit.route->sources > 0) early = !gates_.contains(id) || !gates_.at(id).is_clear();
    return early ? PendingCalls::State::kEarly : PendingCalls::State::kDue;
  };
  while (std::exchange(pending_changed_, false)) {
    advance_gates();
    awaited = awaited_workers();
    for (const CallId id : pending_.take(state_of)) dispatch(calls_.at(id), true);
  }
  std::erase_if(draining_, [this](WorkerId worker) {
    if (pending_.has_call_for(worker)) return false;
    outbox_->send(worker, Stop{});
    return true;
  });
}

void Sequencer::dispatch(ActiveCall& call, bool was_held) {
  Submit& submit = call.submit;
  const Route& route = *submit.route;
  std::optional<std::uint32_t> group;
  if (route.one_group) group = registry_.pick_group(route, caller_of(submit.call));
  if (const Failure* refusal = refusal_among(route, group, was_held)) {
    // A new call to a mesh that was stopped is lost work, unless its caller is on its way out too.
    const WorkerId caller = caller_of(submit.call);
    if (refusal->cause == Failure::Cause::kStopped &&
        (was_held || is_closing_ || (caller != kDriver && registry_[caller].refusal)))
      call.forgiven = true;
    drop(call, *refusal);
    return;
  }
  const auto takes_part = [&](const Target& target) { return group.value_or(target.group) == target.group; };
  call.place = ++dispatched_;
  call.remaining = static_cast<std::size_t>(std::ranges::count_if(route.targets, takes_part));
  call.results.resize(group ? 1 : route.groups);
  call.ranks.reserve(call.remaining);
  for (std::size_t index = 0; index < route.targets.size(); ++index) {
    const Target& target = route.targets[index];
    if (!takes_part(target)) continue;
    ++registry_[target.worker].load;
    outbox_->send(target.worker,
                  Invoke{.call = submit.call,
                         .parent = submit.parent,
                         .kind = route.kind,
                         .method = route.method,
                         .call_rank = static_cast<std::uint32_t>(call.ranks.size()),
                         .answers = target.answers,
                         .alone = call.remaining == 1 && !constructs(route.kind),
                         .fed = submit.fed,
                         .deadline_ns = route.deadline_ns,
                         .sent_ns = submit.sent_ns,
                         .guest = route.guest,
                         .arguments = submit.arguments,
                         .pieces = submit.pieces.empty() ? Blobs() : std::move(submit.pieces[index]),
                         .inputs = submit.inputs});
    call.ranks.push_back({.target = target});
  }
  submit.arguments = {};
  submit.pieces.clear();
  submit.inputs.clear();
  if (!gates_.empty()) note_at_gates(call);
}

void Sequencer::send_to_ranks(const ActiveCall& call, const FromSequencer& message) {
  for (const CallRank& rank : call.ranks) {
    if (!rank.done) outbox_->send(rank.target.worker, message);
  }
}

void Sequencer::on(WorkerId /*from*/, Feed message) {
  ActiveCall* call = find(message.call);
  if (call == nullptr) return;
  call->submit.fed = true;
  if (call->ranks.empty()) {
    call->submit.inputs = std::move(message.inputs);
    pending_changed_ = pending_changed_ || call->submit.route->kind == CallKind::kPush;
  } else {
    send_to_ranks(*call, std::move(message));
  }
}

Sequencer::ActiveCall* Sequencer::finish_rank(WorkerId from, CallId id, std::uint32_t call_rank) {
  ActiveCall* call = find(id);
  if (call == nullptr) return nullptr;
  if (call_rank >= call->ranks.size() || call->ranks[call_rank].target.worker != from)
    throw Error("a reply has the wrong rank");
  if (std::exchange(call->ranks[call_rank].done, true)) return nullptr;
  --call->remaining;
  --registry_[from].load;
  return call;
}

void Sequencer::on(WorkerId from, Returned message) {
  ActiveCall* call = finish_rank(from, message.call, message.call_rank);
  if (call == nullptr) return;
  call->started = true;
  if (const Target& target = call->ranks[message.call_rank].target; target.answers && !call->failed) {
    call->results[call->submit.route->one_group ? 0 : target.group] = std::move(message.value);
  }
  retire_if_over(*call);
}

void Sequencer::retire_if_over(ActiveCall& call) {
  if (call.remaining > 0) return;
  if (call.suspect) blame_suspect(call);
  const CallId id = call.submit.call;
  if (!call.failed) outbox_->send(caller_of(id), Finished{.call = id, .results = std::move(call.results)});
  retire(call);
}

void Sequencer::retire(ActiveCall& call) {
  for (const CallId id : call.later_pushes) {
    if (ActiveCall* push = find(id); push != nullptr && --push->earlier_calls == 0) pending_changed_ = true;
  }
  if (gates_.erase(call.submit.call) > 0) pending_changed_ = true;
  calls_.erase(calls_.find(call.submit.call));
}

void Sequencer::drop(ActiveCall& call, const Failure& failure) {
  const CallId id = call.submit.call;
  send_to_ranks(call, Drop{id});
  for (const CallRank& rank : call.ranks) {
    if (!rank.done) --registry_[rank.target.worker].load;
  }
  if (call.ranks.empty() && eager()) pending_changed_ = true;
  if (!call.failed) tell_failure(call, failure);
  retire(call);
}

void Sequencer::on(WorkerId from, Cancel message) {
  ActiveCall* call = find(message.call);
  if (call == nullptr || call->failed || call->started) {
    outbox_->send(from, CancelRefused{message.call});
  } else if (call->ranks.empty() || !call->submit.fed) {
    drop(*call, cancellation(call->submit));
  } else if (call->votes_missing == 0) {
    call->votes_missing = call->ranks.size();
    send_to_ranks(*call, Hold{message.call});
  }
}

void Sequencer::on(WorkerId /*from*/, Vote message) {
  ActiveCall* call = find(message.call);
  if (call == nullptr || call->votes_missing == 0) return;
  if (!message.held) {
    call->started = true;
    call->votes_missing = 0;
    send_to_ranks(*call, Release{message.call});
    outbox_->send(caller_of(message.call), CancelRefused{message.call});
  } else if (--call->votes_missing == 0) {
    drop(*call, cancellation(call->submit));
  }
}

void Sequencer::on(WorkerId /*from*/, Yielded message) {
  const ActiveCall* call = find(message.call);
  if (call != nullptr && !call->failed) outbox_->send(caller_of(call->submit.call), std::move(message));
}

void Sequencer::on(WorkerId /*from*/, Resume message) {
  ActiveCall* call = find(message.call);
  if (call == nullptr) return;
  if (call->ranks.empty() || !call->submit.fed) {
    drop(*call, cancellation(call->submit));
  } else {
    send_to_ranks(*call, message);
  }
}

void Sequencer::on(WorkerId from, const FindMesh& message) {
  outbox_->send(from, Finished{.call = message.call, .results = {registry_.find(message.name)}});
}

void Sequencer::on(WorkerId from, const FindVersion& message) {
  const Blob version(std::to_string(registry_.version_of(message.channel)));
  outbox_->send(from, Finished{.call = message.call, .results = {version}});
}

}  // namespace shoal::rpc
