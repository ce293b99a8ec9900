#include "shoal/rpc/call_index.h"

#include "shoal/rpc/call_table.h"

namespace shoal::rpc {

void CallIndex::add(const ActiveCall& call) {
  const auto add_each = [&](const auto& ranks) {
    std::uint32_t rank = 0;
    for (const Target& target : ranks) parts_[target.worker].push_back({.call = call.id(), .rank = rank++});
    size_ += rank;
  };
  if (call.is_held()) {
    add_each(call.route().targets);
  } else {
    add_each(call.ranks);
  }
  made_[call.caller()].push_back(call.id());
  ++size_;
}

}  // namespace shoal::rpc
