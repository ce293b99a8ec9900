#pragma once

#include <cstdint>
#include <unordered_map>

#include "shoal/base/limits.h"

namespace shoal::wire {

// How many replies each call still lacks, so that those which have come can wait for the rest and travel
// with them. It may be wrong, as when a rank has died, so nothing may wait on it for long.
class ReplyCount {
 public:
  void expect(std::uint64_t call, std::size_t ranks) {
    if (missing_.size() >= limits::kGatheredCalls) missing_.clear();  // of calls that never got all theirs
    missing_[call] += ranks;
  }

  // Whether more are to come.
  bool count(std::uint64_t call, std::size_t replies) {
    const auto missing = missing_.find(call);
    if (missing == missing_.end()) return false;
    if (missing->second > replies) {
      missing->second -= replies;
      return true;
    }
    missing_.erase(missing);
    return false;
  }

  void forget(std::uint64_t call) { missing_.erase(call); }
  void forget_all() { missing_.clear(); }

 private:
  std::unordered_map<std::uint64_t, std::size_t> missing_;
};

}  // namespace shoal::wire
