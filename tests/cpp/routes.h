#pragma once

#include <string>
#include <vector>

#include "shoal/rpc/messages.h"

namespace shoal::test {

using Workers = std::vector<rpc::WorkerId>;

// Every worker is a group of its own.
inline rpc::Route route_to(const Workers& workers, std::string method,
                           rpc::CallKind kind = rpc::CallKind::kMethod) {
  rpc::Route route{.kind = kind, .method = std::move(method), .targets = {}};
  for (const rpc::WorkerId worker : workers)
    route.targets.push_back({.worker = worker, .group = route.groups++});
  return route;
}

}  // namespace shoal::test
