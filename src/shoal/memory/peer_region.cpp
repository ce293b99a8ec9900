#include "shoal/memory/peer_region.h"

namespace shoal::memory {

void PeerRegion::hold(Extent extent) {
  if (extent.offset < region_.offset || extent.offset >= region_.offset + region_.size) return;
  const std::scoped_lock lock(mutex_);
  held_.emplace(extent.offset, sys::round_up(extent.size, sys::page_size()));
}

void PeerRegion::release(Extent extent) {
  const std::scoped_lock lock(mutex_);
  const auto found = held_.find(extent.offset);
  if (found == held_.end()) return;
  held_.erase(found);
  if (orphaned_ && !held_.contains(extent.offset)) file_->discard(extent);
}

void PeerRegion::owner_died() {
  const std::scoped_lock lock(mutex_);
  orphaned_ = true;
  std::uint64_t gap = region_.offset;
  for (const auto& [offset, size] : held_) {
    if (offset > gap) file_->discard({.offset = gap, .size = offset - gap});
    gap = offset + size;
  }
  file_->discard({.offset = gap, .size = region_.offset + region_.size - gap});
}

}  // namespace shoal::memory
