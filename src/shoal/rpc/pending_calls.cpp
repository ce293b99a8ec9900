#include "shoal/rpc/pending_calls.h"

#include <algorithm>
#include <utility>

namespace shoal::rpc {

bool PendingCalls::is_in_the_way_of(CallId call, const Route& route) const {
  return !blocked_.empty() && std::ranges::any_of(route.targets, [&](const Target& target) {
    return blocked_.contains({target.worker, caller_of(call)});
  });
}

bool PendingCalls::has_call_for(WorkerId worker) const {
  const auto first = blocked_.lower_bound({worker, 0});
  return first != blocked_.end() && first->first == worker;
}

void PendingCalls::add(CallId call, std::shared_ptr<const Route> route) {
  for (const Target& target : route->targets) blocked_.emplace(target.worker, caller_of(call));
  held_.push_back({.call = call, .route = std::move(route)});
}

std::vector<CallId> PendingCalls::take(const std::function<State(CallId)>& state_of) {
  std::vector<CallId> taken;
  blocked_.clear();
  for (Held& held : std::exchange(held_, {})) {
    const State state = state_of(held.call);
    if (state == State::kEnded) continue;
    if (state == State::kDue && !is_in_the_way_of(held.call, *held.route)) {
      taken.push_back(held.call);
    } else {
      add(held.call, std::move(held.route));
    }
  }
  return taken;
}

}  // namespace shoal::rpc
