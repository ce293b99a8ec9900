#include "shoal/rpc/holdback.h"

#include <algorithm>
#include <utility>

namespace shoal::rpc {

bool Holdback::is_in_the_way_of(CallId call, const Route& route) const {
  return !blocked_.empty() && std::ranges::any_of(route.targets, [&](const Target& target) {
    return blocked_.contains({caller_of(call), target.worker});
  });
}

void Holdback::add(CallId call, std::shared_ptr<const Route> route) {
  for (const Target& target : route->targets) blocked_.emplace(caller_of(call), target.worker);
  held_.push_back({.call = call, .route = std::move(route)});
}

std::vector<CallId> Holdback::take(const std::function<State(CallId)>& state_of) {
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
