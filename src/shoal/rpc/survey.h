// What the sequencer tells the agent of its calls, pools and queues, for the commands that look at a run.
#pragma once

#include "shoal/rpc/messages.h"

namespace shoal::rpc {

// An unfinished call.
struct CallSurvey {
  CallId id = 0;
  CallId parent = 0;
  std::string method{};
  CallKind kind = CallKind::kMethod;
  bool failed = false;
  bool is_async = false;
  std::int64_t sent_ns = 0;
  PoolId pool = 0;  // if one of its members is to run it
  QueueId queue = 0;
  std::uint32_t count = 0;  // of a take
  std::string key{};
  WorkerId key_holder = kDriver;  // a worker of the member that it waits for
  std::vector<CallId> behind{};   // the calls that must finish before it can be run
  std::vector<WorkerId> finished{};
  std::vector<WorkerId> missing{};
  static auto fields(auto& self) {
    return std::tie(self.id, self.parent, self.method, self.kind, self.failed, self.is_async, self.sent_ns,
                    self.pool, self.queue, self.count, self.key, self.key_holder, self.behind, self.finished,
                    self.missing);
  }
};

struct MemberSurvey {
  std::string phase{};
  std::vector<WorkerId> workers{};
  std::uint64_t running = 0;
  std::uint64_t waiting = 0;  // for it alone
  bool is_blocked = false;    // one of its workers can start no call
  static auto fields(auto& self) {
    return std::tie(self.phase, self.workers, self.running, self.waiting, self.is_blocked);
  }
};

struct PoolSurvey {
  std::string name{};
  std::uint64_t size = 0;
  std::uint64_t limit = 0;  // zero for none
  std::uint64_t waiting = 0;
  std::uint64_t keys = 0;
  std::uint64_t finished = 0;
  std::uint64_t replaced = 0;
  bool is_closed = false;
  std::string failure{};
  std::vector<MemberSurvey> members{};
  std::vector<WorkerId> origins{};  // of its workers, past and present
  static auto fields(auto& self) {
    return std::tie(self.name, self.size, self.limit, self.waiting, self.keys, self.finished, self.replaced,
                    self.is_closed, self.failure, self.members, self.origins);
  }
};

struct QueueSurvey {
  std::string name{};
  std::uint64_t items = 0;
  std::uint64_t most_items = 0;
  std::uint64_t bytes = 0;
  std::uint64_t most_bytes = 0;
  std::uint64_t waiting_puts = 0;
  std::uint64_t waiting_takes = 0;
  std::uint64_t put = 0;
  std::uint64_t taken = 0;
  std::uint64_t lost = 0;
  bool is_closed = false;
  std::vector<WorkerId> producers{};  // by origin
  std::vector<WorkerId> takers{};
  static auto fields(auto& self) {
    return std::tie(self.name, self.items, self.most_items, self.bytes, self.most_bytes, self.waiting_puts,
                    self.waiting_takes, self.put, self.taken, self.lost, self.is_closed, self.producers,
                    self.takers);
  }
};

// Every pool and queue, in the order of their ids.
struct Census {
  std::vector<PoolSurvey> pools{};
  std::vector<QueueSurvey> queues{};
  static auto fields(auto& self) { return std::tie(self.pools, self.queues); }
};

}  // namespace shoal::rpc
