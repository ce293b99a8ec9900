#pragma once

#include <unordered_map>
#include <vector>

#include "shoal/rpc/messages.h"

namespace shoal::rpc {

struct ActiveCall;

// A worker's part in a call.
struct CallPart {
  CallId call = 0;
  std::uint32_t rank = 0;  // among its ranks, or its targets while it is held
};

// The calls that each worker is in, and has made, so that an exit takes no walk over every rank of every
// call. Nothing is ever taken out, so an entry may be out of date or there twice.
class CallIndex {
 public:
  void add(const ActiveCall& call);

  const std::vector<CallPart>& parts_of(WorkerId worker) { return parts_[worker]; }
  const std::vector<CallId>& made_by(WorkerId caller) { return made_[caller]; }
  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  std::unordered_map<WorkerId, std::vector<CallPart>> parts_;
  std::unordered_map<WorkerId, std::vector<CallId>> made_;
  std::size_t size_ = 0;
};

}  // namespace shoal::rpc
