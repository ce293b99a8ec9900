#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <set>
#include <vector>

#include "shoal/rpc/messages.h"

namespace shoal::rpc {

// Calls that the sequencer has not yet queued on their workers: pushes that are not due, calls that wait at a
// push's gate, and the same caller's later calls that share a worker with a held one and so must not overtake
// it.
class PendingCalls {
 public:
  enum class State : std::uint8_t { kEarly, kDue, kEnded };

  [[nodiscard]] bool empty() const { return held_.empty(); }
  [[nodiscard]] bool is_in_the_way_of(CallId call, const Route& route) const;

  [[nodiscard]] bool has_call_for(WorkerId worker) const;

  void add(CallId call, std::shared_ptr<const Route> route);
  // Removes and returns, in order, the calls that are due and have no held call in their way.
  // Forgets those that have ended.
  std::vector<CallId> take(const std::function<State(CallId)>& state_of);

 private:
  struct Held {
    CallId call;
    std::shared_ptr<const Route> route;
  };

  std::vector<Held> held_;
  std::set<std::pair<WorkerId, WorkerId>> blocked_;  // worker and caller
};

}  // namespace shoal::rpc
