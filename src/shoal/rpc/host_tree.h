#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "shoal/rpc/messages.h"

namespace shoal::rpc {

// Which host is whose parent. The driver's host is the root. An *orphan* has lost its parent, and keeps the
// hosts below it.
class HostTree {
 public:
  HostTree() { nodes_[kDriversHost]; }

  // Gives a host the shallowest parent that has under `fanout` children, or else the root, which may have a
  // lower limit. A host moves when its parent has failed, so that one is doubted from then on, and gets no
  // more hosts below it.
  HostId place(HostId host, std::size_t fanout, std::optional<std::size_t> of_root = {});
  void trust(HostId host) { nodes_.at(host).is_doubted = false; }
  // Returns its children, which are now orphans.
  std::vector<HostId> remove(HostId host);

  [[nodiscard]] std::optional<HostId> parent_of(HostId host) const;
  // From the root to it. Empty if it is an orphan, or is below one.
  [[nodiscard]] std::vector<HostId> path_to(HostId host) const;
  // It and all below it, each after its parent.
  [[nodiscard]] std::vector<HostId> subtree_of(HostId host) const;

 private:
  struct Node {
    std::optional<HostId> parent{};
    std::vector<HostId> children{};
    bool is_doubted = false;
  };

  // Returns the parent that it had.
  std::optional<HostId> detach(HostId host);

  std::unordered_map<HostId, Node> nodes_;
};

}  // namespace shoal::rpc
