#include "shoal/transfer/peer_mappings.h"

#include <algorithm>

namespace shoal::transfer {
namespace {

// The end of `regions` if the array is not all inside one of them.
auto region_with(const std::vector<sys::SharedRegion>& regions, const memory::Array& array) {
  auto low = reinterpret_cast<std::uintptr_t>(array.data);
  std::uintptr_t high = low + array.item_size;
  for (std::size_t axis = 0; axis < array.shape.size(); ++axis) {
    const std::ptrdiff_t reach = array.strides[axis] * static_cast<std::ptrdiff_t>(array.shape[axis] - 1);
    (reach < 0 ? low : high) += static_cast<std::uintptr_t>(reach);
  }
  const auto after = std::ranges::upper_bound(regions, low, {}, &sys::SharedRegion::start);
  if (after == regions.begin()) return regions.end();
  return high <= std::prev(after)->start + std::prev(after)->range.size ? std::prev(after) : regions.end();
}

}  // namespace

void SharedTensors::add_shared(const std::vector<Shards>& bound) {
  const std::vector<sys::SharedRegion> regions = sys::shared_regions();
  std::map<std::uintptr_t, std::uint32_t> range_at;
  for (std::uint32_t number = 0; number < bound.size(); ++number) {
    const auto is_shared = [&](const memory::Array& shard) {
      return shard.bytes() > 0 && region_with(regions, shard) != regions.end();
    };
    if (bound[number].empty() || !std::ranges::all_of(bound[number], is_shared)) continue;
    Tensor& tensor = tensors.emplace_back(Tensor{.number = number});
    for (const memory::Array& shard : bound[number]) {
      const sys::SharedRegion& region = *region_with(regions, shard);
      const auto [range, is_new] = range_at.try_emplace(region.start, ranges.size());
      if (is_new) ranges.push_back(region.range);
      tensor.shards.push_back({.range = range->second,
                               .offset = reinterpret_cast<std::uintptr_t>(shard.data) - region.start,
                               .item_size = shard.item_size,
                               .shape = shard.shape,
                               .strides = shard.strides});
    }
  }
}

void PeerMappings::take(pid_t owner, const SharedTensors& note) {
  tensors_.clear();
  auto earlier = std::exchange(mappings_, {});
  for (const sys::FileRange& range : note.ranges) {
    if (auto kept = earlier.extract(range)) {
      mappings_.insert(std::move(kept));
    } else {
      mappings_.try_emplace(range, sys::map_to_read(owner, range));
    }
  }
  for (const SharedTensors::Tensor& tensor : note.tensors) {
    Shards& shards = tensors_[tensor.number];
    for (const SharedTensors::Shard& shard : tensor.shards) {
      shards.push_back({.data = mappings_.at(note.ranges.at(shard.range)).data() + shard.offset,
                        .item_size = shard.item_size,
                        .shape = shard.shape,
                        .strides = shard.strides});
    }
  }
}

}  // namespace shoal::transfer
