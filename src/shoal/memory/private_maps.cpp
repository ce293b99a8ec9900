#include "shoal/memory/private_maps.h"

#include <algorithm>

#include "shoal/base/limits.h"

namespace shoal::memory {

View PrivateMaps::map(const sys::Fd& file, Extent extent) {
  std::unique_ptr<Entry> entry = take(extent);
  if (!entry) {
    entry = std::make_unique<Entry>(Entry{
        .extent = extent, .mapping = {file, extent.offset, extent.size, sys::Mapping::Writes::kPrivate}});
  }
  const std::span bytes(entry->mapping.data(), extent.size);
  const auto release = [maps = weak_from_this(), used = extent.size](Entry* released) {
    std::unique_ptr<Entry> owned(released);
    if (const auto still = maps.lock()) still->keep_if_unwritten(std::move(owned), used);
  };
  return {.owner = std::shared_ptr<Entry>(entry.release(), release), .bytes = bytes};
}

std::unique_ptr<PrivateMaps::Entry> PrivateMaps::take(Extent extent) {
  const std::scoped_lock lock(mutex_);
  const auto found =
      std::ranges::find(kept_, extent.offset, [](const auto& one) { return one->extent.offset; });
  if (found == kept_.end()) return nullptr;
  std::unique_ptr<Entry> entry = std::move(*found);
  kept_.erase(found);
  kept_bytes_ -= entry->extent.size;
  return entry->extent.size >= extent.size ? std::move(entry) : nullptr;
}

void PrivateMaps::keep_if_unwritten(std::unique_ptr<Entry> entry, std::size_t used_bytes) noexcept {
  if (entry->extent.size < limits::kSmallestKeptMap || entry->extent.size > limits::kKeptMapBytes ||
      !sys::is_unwritten({entry->mapping.data(), used_bytes}))
    return;
  const std::scoped_lock lock(mutex_);
  kept_bytes_ += entry->extent.size;
  kept_.push_front(std::move(entry));
  for (; kept_bytes_ > limits::kKeptMapBytes || kept_.size() > limits::kKeptMaps; kept_.pop_back())
    kept_bytes_ -= kept_.back()->extent.size;
}

}  // namespace shoal::memory
