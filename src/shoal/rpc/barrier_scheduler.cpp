#include "shoal/rpc/barrier_scheduler.h"

#include <span>
#include <utility>

#include "shoal/base/error.h"

namespace shoal::rpc {
namespace {

std::unordered_set<WorkerId> workers_of(const Route& route) {
  const auto workers = std::views::transform(route.targets, &Target::worker);
  return {workers.begin(), workers.end()};
}

}  // namespace

void BarrierScheduler::hold(const ActiveCall& call) {
  block_behind(call);
  if (call.kind() == CallKind::kPush) {
    note_earlier_calls(call);
    if (call.route().sources > 0) ungated_.push_back(call.id());
  }
  // One that is early changes nothing, and thousands may come in a row.
  const bool may_be_due = call.kind() == CallKind::kPush && !is_early(call);
  if (may_be_due || (call.caller() != kDriver && gate_before(call))) has_changed_ = true;
}

// A place in the queue would not be enough, since async methods overlap. Streams wait on their reader, who
// may be waiting for this push.
void BarrierScheduler::note_earlier_calls(const ActiveCall& push) {
  for (const ActiveCall* call : calls_->ordered_beside(push.route())) {
    if (call == &push || call->caller() != push.caller() || call->kind() == CallKind::kStream) continue;
    if (push.route().awaits_only_pushes && call->kind() != CallKind::kPush) continue;
    if (call->route().is_unordered) continue;
    later_pushes_[call->id()].push_back(push.id());
    ++earlier_calls_[push.id()];
  }
}

void BarrierScheduler::block_behind(const ActiveCall& call) {
  for (const Target& target : call.route().targets) blocked_.emplace(target.worker, call.caller());
  held_.push_back(call.id());
}

bool BarrierScheduler::is_behind_held(const ActiveCall& call) const {
  const auto is_blocked = [&](const Target& target) {
    return blocked_.contains({target.worker, call.caller()});
  };
  return std::ranges::any_of(call.route().targets, is_blocked);
}

bool BarrierScheduler::holds_call_for(WorkerId worker) const {
  const auto first = blocked_.lower_bound({worker, 0});
  return first != blocked_.end() && first->first == worker;
}

bool BarrierScheduler::is_early(const ActiveCall& call) const {
  return call.kind() == CallKind::kPush && (!call.submit.fed || earlier_calls_.contains(call.id()));
}

std::optional<CallId> BarrierScheduler::gate_before(const ActiveCall& call) const {
  for (const auto& [push, gate] : gates_) {
    const auto is_marked = [&gate](const Target& target) { return gate.contains(target.worker); };
    if (caller_of(push) != call.caller() && std::ranges::any_of(call.route().targets, is_marked)) return push;
  }
  return std::nullopt;
}

bool BarrierScheduler::is_gated(WorkerId worker) const {
  return std::ranges::any_of(gates_, [worker](const auto& gate) { return gate.second.contains(worker); });
}

void BarrierScheduler::release(const std::function<void(CallId)>& dispatch) {
  if (!has_changed_) return;
  while (std::exchange(has_changed_, false)) {
    advance_gates();
    for (const CallId id : take_due()) dispatch(id);
  }
  std::erase_if(draining_, [this](WorkerId worker) {
    if (holds_call_for(worker)) return false;
    outbox_->send(worker, Stop{});
    return true;
  });
}

std::vector<CallId> BarrierScheduler::take_due() {
  std::optional<std::unordered_set<WorkerId>> awaited;  // seldom needed, and it takes a walk over all calls
  const auto is_awaited = [&](WorkerId caller) {
    if (caller != kDriver && !awaited) awaited = awaited_workers();
    return awaited && awaited->contains(caller);
  };
  const auto is_due = [&](const ActiveCall& call) {
    if (call.route().sources > 0) return gates_.contains(call.id()) && gates_.at(call.id()).is_clear();
    return !is_early(call) && (!gate_before(call) || is_awaited(call.caller()));
  };
  std::vector<CallId> due;
  blocked_.clear();
  for (const CallId id : std::exchange(held_, {})) {
    const ActiveCall* call = calls_->find(id);
    if (call == nullptr) continue;
    if (is_due(*call) && !is_behind_held(*call)) {
      due.push_back(id);
    } else {
      block_behind(*call);
    }
  }
  return due;
}

// Workers that have not reached a mark, those that run calls of theirs, and so on.
std::unordered_set<WorkerId> BarrierScheduler::awaited_workers() const {
  std::unordered_set<WorkerId> awaited;
  const auto into_awaited = [&] { return std::inserter(awaited, awaited.end()); };
  for (const auto& [push, gate] : gates_) std::ranges::copy(missing_at_gate(push), into_awaited());
  for (std::size_t before = 0; std::exchange(before, awaited.size()) != awaited.size();) {
    for (const ActiveCall& call : calls_->all()) {
      if (awaited.contains(call.caller())) std::ranges::copy(call.missing(), into_awaited());
    }
  }
  return awaited;
}

void BarrierScheduler::mark(CallId push, WorkerId worker) {
  Gate& gate = gates_[push];
  ++gate.marks[worker];
  ++gate.missing;
  outbox_->send(worker, Mark{push});
}

void BarrierScheduler::advance_gates() {
  std::erase_if(ungated_, [this](CallId id) {
    const ActiveCall* push = calls_->find(id);
    if (push == nullptr) return true;
    const Route& route = push->route();
    const auto is_rival = [&](CallId other) { return calls_->at(other).involves(workers_of(route)); };
    if (is_early(*push) || std::ranges::any_of(std::views::keys(gates_), is_rival)) return false;
    for (const Target& source : std::span(route.targets).first(route.sources)) mark(id, source.worker);
    return true;
  });
  for (const auto& [push, gate] : gates_) {
    if (!gate.is_clear()) continue;
    for (const Target& target : calls_->at(push).route().targets) {
      if (!gate.contains(target.worker)) mark(push, target.worker);
    }
  }
}

void BarrierScheduler::on_mark(WorkerId from, CallId push) {
  Gate* gate = find_in(gates_, push);
  if (gate == nullptr) return;
  std::size_t* marks = find_in(gate->marks, from);
  if (marks == nullptr || *marks == 0) throw Error("a mark came back twice");
  --*marks;
  if (--gate->missing == 0) has_changed_ = true;
}

// A call that was let through goes ahead of the push, so its ranks must reach a new mark.
void BarrierScheduler::on_dispatched(const ActiveCall& call) {
  if (gates_.empty()) return;
  if (gates_.erase(call.id()) > 0 || call.caller() != kDriver) has_changed_ = true;
  for (const auto& [push, gate] : gates_) {
    for (const WorkerId worker : call.missing()) {
      if (gate.contains(worker)) mark(push, worker);
    }
  }
}

void BarrierScheduler::on_retired(const ActiveCall& call) {
  if (call.is_held() && holds_any()) {
    gates_.erase(call.id());
    has_changed_ = true;
  }
  const auto waiting = later_pushes_.extract(call.id());
  if (!waiting) return;
  for (const CallId push : waiting.mapped()) {
    if (--earlier_calls_.at(push) > 0) continue;
    earlier_calls_.erase(push);
    has_changed_ = true;
  }
}

void BarrierScheduler::stop_after_held(WorkerId worker) {
  if (holds_call_for(worker)) {
    draining_.insert(worker);
  } else {
    outbox_->send(worker, Stop{});
  }
}

bool BarrierScheduler::is_obstacle(const ActiveCall& call) const {
  return call.kind() == CallKind::kPush || later_pushes_.contains(call.id());
}

BarrierScheduler::Obstacles BarrierScheduler::obstacles() const {
  Obstacles oldest;
  if (!holds_any()) return oldest;
  for (const ActiveCall& call : calls_->all()) {
    if (!is_obstacle(call)) continue;
    CallId& id = oldest.try_emplace(call.caller(), call.id()).first->second;
    id = std::min(id, call.id());
  }
  return oldest;
}

std::optional<CallId> BarrierScheduler::first_ahead_of(const ActiveCall& call,
                                                       const Obstacles& obstacles) const {
  const CallId* oldest = find_in(obstacles, call.caller());
  return oldest != nullptr && *oldest < call.id() ? *oldest : gate_before(call);
}

std::vector<CallId> BarrierScheduler::calls_ahead_of(const ActiveCall& call) const {
  const auto is_ahead = [&](const ActiveCall& other) {
    return other.caller() == call.caller() && other.id() < call.id() && is_obstacle(other);
  };
  std::vector<CallId> ahead = calls_->select(is_ahead, &ActiveCall::id);
  if (const auto push = gate_before(call)) ahead.push_back(*push);
  return ahead;
}

std::vector<WorkerId> BarrierScheduler::missing_at_gate(CallId push) const {
  if (!gates_.contains(push)) return {};
  std::vector<WorkerId> workers;
  for (const auto& [worker, marks] : gates_.at(push).marks) {
    if (marks > 0) workers.push_back(worker);
  }
  return workers;
}

}  // namespace shoal::rpc
