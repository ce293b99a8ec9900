#pragma once

#include "shoal/base/clock.h"
#include "shoal/base/json.h"
#include "shoal/rpc/survey.h"

namespace shoal::agent {

// The driver's latest word on the run's pools and queues, which outlasts it.
class ServingRecord {
 public:
  // True if that is news.
  bool update(rpc::Census census, Time now);
  [[nodiscard]] bool is_empty() const { return census_.pools.empty() && census_.queues.empty(); }
  void add_to(JsonObject& json, Time now) const;

 private:
  // When a queue's items last came, or went, and the longest pause between two such times.
  struct Pace {
    std::uint64_t count = 0;
    Time since = kNever;
    Duration longest_pause{};

    void note(std::uint64_t new_count, Time now);
    [[nodiscard]] JsonObject json(const std::vector<rpc::WorkerId>& origins, std::uint64_t waiting,
                                  Time now) const;
  };

  rpc::Census census_;
  std::vector<std::pair<Pace, Pace>> paces_;  // of each queue's puts and takes
};

}  // namespace shoal::agent
