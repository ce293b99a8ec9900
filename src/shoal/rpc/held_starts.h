#pragma once

#include <map>
#include <memory>
#include <set>
#include <unordered_map>
#include <vector>

#include "shoal/rpc/agent_messages.h"
#include "shoal/rpc/registry.h"

namespace shoal::rpc {

// Workers that may not start until workers on other hosts have gone. An agent sees to those on its own host.
class HeldStarts {
 public:
  // Workers that are started together, under one precondition.
  class Batch {
   public:
    // What this worker's agent must wait for. If that is held, on_exit() will name the worker.
    Precondition add(WorkerId worker, HostId host);

   private:
    friend class HeldStarts;

    [[nodiscard]] bool holds(HostId host) const { return left_.size() > left_.count(host); }

    std::string reason_;
    std::map<HostId, std::vector<WorkerId>> gone_;
    std::map<HostId, std::size_t> left_;  // how many of those are still there, if any
    std::map<HostId, std::vector<WorkerId>> held_;
  };

  std::shared_ptr<Batch> begin(const Precondition& precondition, Registry& registry,
                               const std::set<WorkerId>& present);
  // Returns the workers that need be held no longer.
  std::vector<WorkerId> on_exit(WorkerId worker, HostId host);

 private:
  std::unordered_map<WorkerId, std::vector<std::shared_ptr<Batch>>> waiting_for_;
};

}  // namespace shoal::rpc
