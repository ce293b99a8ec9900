#include "shoal/rpc/call_table.h"

#include <utility>

namespace shoal::rpc {
namespace {

bool has_at(const ActiveCall& call, std::uint32_t rank, WorkerId worker) {
  const auto has_it = [&](const auto& ranks) { return rank < ranks.size() && ranks[rank].worker == worker; };
  return call.is_held() ? has_it(call.route().targets) : has_it(call.ranks);
}

}  // namespace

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
  note_change(call);
  return call;
}

void CallTable::note_change(const ActiveCall& call) {
  if (!lookup_) return;
  lookup_->changed.push_back(call.id());
  if (lookup_->index.size() + lookup_->changed.size() > lookup_->most) lookup_.reset();
}

CallIndex& CallTable::index() const {
  if (!lookup_) {
    Lookup& made = lookup_.emplace(Lookup{});
    for (const ActiveCall& call : all()) made.index.add(call);
    made.most = 2 * made.index.size();
  }
  for (const CallId id : std::exchange(lookup_->changed, {})) {
    if (const ActiveCall* call = find(id)) lookup_->index.add(*call);
  }
  return lookup_->index;
}

void CallTable::remove(CallId id) {
  const auto entry = calls_.extract(id);
  if (!entry || !entry.mapped().is_ordered()) return;
  const std::size_t place = ordered_.back()->listed_at = entry.mapped().listed_at;
  ordered_[place] = ordered_.back();
  ordered_.pop_back();
}

std::vector<CallPart> CallTable::calls_on(WorkerId worker) const {
  const auto is_on_it = [&](const CallPart& part) {
    const ActiveCall* call = find(part.call);
    if (call == nullptr || !has_at(*call, part.rank, worker)) return false;
    return call->is_held() ? !call->route().one_group : !call->ranks[part.rank].done;
  };
  std::vector<CallPart> parts;
  std::ranges::copy_if(index().parts_of(worker), std::back_inserter(parts), is_on_it);
  std::ranges::sort(parts, {}, [this](const CallPart& part) { return at(part.call).order(); });
  parts.erase(std::ranges::unique(parts, {}, &CallPart::call).begin(), parts.end());
  return parts;
}

std::vector<const ActiveCall*> CallTable::ordered_beside(const Route& route) const {
  constexpr std::size_t kWorthAnIndex = 64;  // as when each rank of a mesh is called by itself
  std::vector<const ActiveCall*> found;
  if (route.targets.size() != 1 || ordered_.size() < kWorthAnIndex) {
    const auto listed = std::views::transform(route.targets, &Target::worker);
    const std::unordered_set<WorkerId> workers(listed.begin(), listed.end());
    std::ranges::copy_if(ordered_, std::back_inserter(found),
                         [&workers](const ActiveCall* call) { return call->involves(workers); });
    return found;
  }
  const WorkerId worker = route.targets.front().worker;
  for (const CallPart& part : index().parts_of(worker)) {
    const ActiveCall* call = find(part.call);
    if (call != nullptr && call->is_ordered() && has_at(*call, part.rank, worker)) found.push_back(call);
  }
  std::ranges::sort(found);
  found.erase(std::ranges::unique(found).begin(), found.end());
  return found;
}

std::vector<CallId> CallTable::calls_of(WorkerId caller) const {
  std::vector<CallId> ids = index().made_by(caller);
  std::erase_if(ids, [this](CallId id) { return find(id) == nullptr; });
  std::ranges::sort(ids, {}, [this](CallId id) { return at(id).number; });
  ids.erase(std::ranges::unique(ids).begin(), ids.end());
  return ids;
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
