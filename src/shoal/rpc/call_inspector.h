#pragma once

#include "shoal/rpc/pool_scheduler.h"
#include "shoal/rpc/queue_table.h"

namespace shoal::rpc {

struct Backlog {
  std::size_t calls = 0;
  std::size_t original = 0;          // of those, how many were made before the stop
  std::vector<std::string> lines{};  // about the oldest
};

// Says what unfinished calls are waiting for. It changes nothing.
class CallInspector {
 public:
  CallInspector(const CallTable& calls, const BarrierScheduler& barriers, const PoolScheduler& pools,
                const QueueTable& queues, Registry& registry)
      : calls_(&calls), barriers_(&barriers), pools_(&pools), queues_(&queues), registry_(&registry) {}

  // The oldest unfinished calls, those in `wanted`, and those that they are behind. Oldest first.
  [[nodiscard]] std::vector<CallSurvey> survey(std::vector<CallId> wanted) const;
  [[nodiscard]] Backlog backlog(const StopScope& scope) const;
  [[nodiscard]] std::string explain(const ActiveCall& call) const;
  // Empty unless all that the push waits for is its caller's async calls.
  [[nodiscard]] std::string explain_wait_for_async_calls(const ActiveCall& push) const;

 private:
  // The oldest of the calls that feed it, or that keep it held.
  [[nodiscard]] const ActiveCall* first_ahead_of(const ActiveCall& call) const;
  // Of one that waits for no other call. Empty if it is held all the same.
  [[nodiscard]] std::string explain_own_wait(const ActiveCall& call) const;
  [[nodiscard]] std::string explain_ranks(const ActiveCall& call) const;

  const CallTable* calls_;
  const BarrierScheduler* barriers_;
  const PoolScheduler* pools_;
  const QueueTable* queues_;
  Registry* registry_;
};

}  // namespace shoal::rpc
