#include "shoal/memory/free_list.h"

namespace shoal::memory {

void FreeList::add(Extent extent) {
  if (extent.size == 0) return;
  if (const auto next = size_by_offset_.find(extent.offset + extent.size); next != size_by_offset_.end()) {
    extent.size += next->second;
    remove({.offset = next->first, .size = next->second});
  }
  if (const auto next = size_by_offset_.lower_bound(extent.offset); next != size_by_offset_.begin()) {
    const auto [offset, size] = *std::prev(next);
    if (offset + size == extent.offset) {
      extent = {.offset = offset, .size = size + extent.size};
      remove({.offset = offset, .size = size});
    }
  }
  size_by_offset_.emplace(extent.offset, extent.size);
  by_size_.emplace(extent.size, extent.offset);
  bytes_ += extent.size;
}

std::optional<Extent> FreeList::take(std::uint64_t size) {
  const auto fit = by_size_.lower_bound({size, 0});
  if (fit == by_size_.end()) return std::nullopt;
  const auto [found, offset] = *fit;
  remove({.offset = offset, .size = found});
  add({.offset = offset + size, .size = found - size});
  return Extent{.offset = offset, .size = size};
}

std::vector<Extent> FreeList::take_all() {
  std::vector<Extent> all;
  all.reserve(size_by_offset_.size());
  for (const auto& [offset, size] : size_by_offset_) all.push_back({.offset = offset, .size = size});
  *this = {};
  return all;
}

void FreeList::remove(Extent extent) {
  size_by_offset_.erase(extent.offset);
  by_size_.erase({extent.size, extent.offset});
  bytes_ -= extent.size;
}

}  // namespace shoal::memory
