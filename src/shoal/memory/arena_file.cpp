#include "shoal/memory/arena_file.h"

#include <algorithm>

namespace shoal::memory {

std::shared_ptr<ArenaFile> ArenaFile::create() {
  return std::make_shared<ArenaFile>(sys::memory_file("shoal-arena", region(kRegions).offset));
}

View ArenaFile::map(Extent extent) {
  const std::uint64_t start = extent.offset / limits::kWindowBytes * limits::kWindowBytes;
  const std::uint64_t end = sys::round_up(extent.offset + extent.size, limits::kWindowBytes);
  const std::scoped_lock lock(mutex_);
  auto window = windows_.find({start, end});
  if (window == windows_.end()) {
    if (windows_.size() >= limits::kCachedWindows) {
      windows_.erase(
          std::ranges::min_element(windows_, {}, [](const auto& entry) { return entry.second.last_use; }));
    }
    auto mapping = std::make_shared<sys::Mapping>(fd_, start, end - start);
    window = windows_.emplace(std::pair(start, end), Window{.mapping = std::move(mapping)}).first;
  }
  window->second.last_use = ++uses_;
  const auto& mapping = window->second.mapping;
  return {.owner = mapping, .bytes = {mapping->data() + (extent.offset - start), extent.size}};
}

void ArenaFile::discard(Extent extent) const noexcept {
  if (extent.size > 0) sys::discard(fd_, extent.offset, sys::round_up(extent.size, sys::page_size()));
}

}  // namespace shoal::memory
