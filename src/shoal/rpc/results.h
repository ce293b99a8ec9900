// Small results on their way from a host to the driver. Ranks in a row make one parcel, so that the driver
// spends next to nothing on each.
#pragma once

#include <vector>

#include "shoal/rpc/messages.h"
#include "shoal/wire/tree_node.h"

namespace shoal::rpc {

// At a relay.
class ResultPacker {
 public:
  // The value must lie on the heap.
  void add(WorkerId worker, Returned result) { results_.push_back({std::move(result), worker}); }
  void send(wire::TreeNode& node, HostId host);

 private:
  struct Result : Returned {
    WorkerId worker;
  };

  std::vector<Result> results_;
};

// Replaces `values` by one for each of the parcel's ranks. Throws an Error if its body does not hold them.
void unpack_results(const wire::Parcel& parcel, const Blob& body, Blobs& values);

}  // namespace shoal::rpc
