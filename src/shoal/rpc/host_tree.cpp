#include "shoal/rpc/host_tree.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "shoal/base/ranges.h"

namespace shoal::rpc {

std::optional<HostId> HostTree::detach(HostId host) {
  const std::optional<HostId> parent = std::exchange(nodes_[host].parent, std::nullopt);
  if (parent) std::erase(nodes_.at(*parent).children, host);
  return parent;
}

HostId HostTree::place(HostId host, std::size_t fanout, std::optional<std::size_t> of_root) {
  const auto is_full = [&](HostId parent) {
    return nodes_.at(parent).children.size() >= (parent == kDriversHost ? of_root.value_or(fanout) : fanout);
  };
  if (const std::optional<HostId> failed = detach(host)) nodes_.at(*failed).is_doubted = true;
  std::deque<HostId> next{kDriversHost};
  for (; !next.empty() && is_full(next.front()); next.pop_front()) {
    for (const HostId child : nodes_.at(next.front()).children) {
      if (!nodes_.at(child).is_doubted) next.push_back(child);
    }
  }
  const HostId parent = next.empty() ? kDriversHost : next.front();
  nodes_.at(parent).children.push_back(host);
  nodes_.at(host).parent = parent;
  return parent;
}

std::vector<HostId> HostTree::remove(HostId host) {
  detach(host);
  std::vector<HostId> orphans = std::move(nodes_.extract(host).mapped().children);
  for (const HostId orphan : orphans) nodes_.at(orphan).parent.reset();
  return orphans;
}

std::optional<HostId> HostTree::parent_of(HostId host) const {
  const Node* node = find_in(nodes_, host);
  return node != nullptr ? node->parent : std::nullopt;
}

std::vector<HostId> HostTree::path_to(HostId host) const {
  std::vector<HostId> path{host};
  while (path.back() != kDriversHost) {
    const std::optional<HostId> parent = parent_of(path.back());
    if (!parent) return {};
    path.push_back(*parent);
  }
  std::ranges::reverse(path);
  return path;
}

std::vector<HostId> HostTree::subtree_of(HostId host) const {
  std::vector<HostId> hosts;
  if (nodes_.contains(host)) hosts.push_back(host);
  for (std::size_t index = 0; index < hosts.size(); ++index) {
    const std::vector<HostId>& children = nodes_.at(hosts[index]).children;
    hosts.insert(hosts.end(), children.begin(), children.end());
  }
  return hosts;
}

}  // namespace shoal::rpc
