#pragma once

#include "shoal/rpc/pool_scheduler.h"
#include "shoal/rpc/queue_table.h"
#include "shoal/rpc/survey.h"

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

  // Enough of the unfinished calls to show every kind of wait, however many there are: those in `wanted`,
  // the oldest, one of each set that are alike, and what all those wait for. Oldest first.
  [[nodiscard]] std::vector<CallSurvey> survey(std::vector<CallId> wanted) const;
  [[nodiscard]] Census census() const;
  [[nodiscard]] Backlog backlog(const StopScope& scope) const;
  [[nodiscard]] std::string explain(const ActiveCall& call) const;
  // Empty unless all that the push waits for is its caller's async calls.
  [[nodiscard]] std::string explain_wait_for_async_calls(const ActiveCall& push) const;

 private:
  using Obstacles = BarrierScheduler::Obstacles;
  // Equal for calls that wait in the same place, or run on the same worker.
  using Whereabouts = std::tuple<CallKind, PoolId, QueueId, WorkerId, bool>;
  // Of each call that has made any, the oldest in each place.
  using Children = std::unordered_map<CallId, std::map<Whereabouts, CallId>>;

  [[nodiscard]] Whereabouts whereabouts_of(const ActiveCall& call) const;
  [[nodiscard]] std::vector<CallId> examples(const Children& children) const;
  [[nodiscard]] CallSurvey survey_of(const ActiveCall& call, const Obstacles& obstacles) const;
  [[nodiscard]] PoolSurvey survey_of(const PoolScheduler::Pool& pool) const;
  [[nodiscard]] QueueSurvey survey_of(const QueueTable::Queue& queue) const;
  // Those that have a living worker, and the newest of the rest, since the agent forgets ended workers.
  [[nodiscard]] std::vector<WorkerId> remembered_of(const std::set<WorkerId>& origins) const;
  // The oldest of the calls that feed it, or that keep it held.
  [[nodiscard]] const ActiveCall* first_ahead_of(const ActiveCall& call, const Obstacles& obstacles) const;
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
