#include "shoal/rpc/call_table.h"

namespace shoal::rpc {

bool ActiveCall::involves(const std::unordered_set<WorkerId>& workers) const {
  const auto is_among = [&workers](const Target& target) { return workers.contains(target.worker); };
  return is_held() ? std::ranges::any_of(route().targets, is_among) : std::ranges::any_of(ranks, is_among);
}

ActiveCall& CallTable::add(Submit submit) {
  ActiveCall& call = calls_[submit.call];
  call.submit = std::move(submit);
  call.root = call.number = ++submitted_;
  const ActiveCall* parent = call.caller() == kDriver ? nullptr : find(call.submit.parent);
  if (parent != nullptr && parent->route().pool == 0) call.root = parent->root;
  if (call.is_ordered()) {
    call.listed_at = ordered_.size();
    ordered_.push_back(&call);
  }
  return call;
}

void CallTable::remove(CallId id) {
  const auto entry = calls_.extract(id);
  if (!entry || !entry.mapped().is_ordered()) return;
  const std::size_t place = ordered_.back()->listed_at = entry.mapped().listed_at;
  ordered_[place] = ordered_.back();
  ordered_.pop_back();
}

std::vector<CallId> CallTable::calls_on(WorkerId worker) const {
  const auto is_on_it = [worker](const ActiveCall& call) {
    if (!call.is_held()) return std::ranges::count(call.missing(), worker) > 0;
    return !call.route().one_group && std::ranges::count(call.route().targets, worker, &Target::worker) > 0;
  };
  return select(is_on_it, &ActiveCall::order);
}

bool CallTable::is_wanted(const ActiveCall& call) const {
  for (const ActiveCall* link = &call;;) {
    if (!link->is_sound() || link->abandoned || link->kind() == CallKind::kStream) return false;
    const ActiveCall* parent = find(link->submit.parent);
    if (parent == nullptr || parent->number >= link->number) return true;
    link = parent;
  }
}

bool CallTable::is_awaited(CallId id, const StopScope& scope) const {
  const ActiveCall* call = find(id);
  // A constructor leaves nothing but the actor, which the stop discards.
  if (call == nullptr || call->root > scope.horizon || constructs(call->kind()) || !is_wanted(*call))
    return false;
  if (call->route().pool != 0) return false;  // a stop cancels these
  if (scope.guest != 0 && call->route().guest != scope.guest) return false;
  // Only its caller can pass on its inputs.
  return (!call->submit.fed && scope.workers.contains(call->caller())) || call->involves(scope.workers);
}

std::vector<CallId> CallTable::awaited(const StopScope& scope) const {
  return select([&](const ActiveCall& call) { return is_awaited(call.id(), scope); }, &ActiveCall::number);
}

}  // namespace shoal::rpc
