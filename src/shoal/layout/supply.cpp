#include "shoal/layout/supply.h"

#include <algorithm>
#include <tuple>

#include "shoal/base/text.h"

namespace shoal::layout {

Supply::Supply(const Holdings& holdings, std::span<const Offer> offers, std::optional<std::uint32_t> only) {
  const Sizes& shape = offers.front().kind->shape;
  const auto type_of = [](const Offer& offer) {
    return std::tie(offer.kind->dtype, offer.kind->item_size, offer.kind->shape);
  };
  for (const Offer& offer : offers) {
    if (std::ranges::find(unlike, type_of(offer), type_of) == unlike.end()) unlike.push_back(offer);
    if (offer.kind->shape != shape) return;
  }

  std::uint32_t place = 0;
  for (const Offer& offer : offers) {
    for (std::uint32_t shard = 0; shard < offer.kind->shards.size(); ++shard) {
      ++place;
      if (const Box& box = offer.kind->shards[shard]; box.volume() > 0)
        copies[box].push_back({.offer = offer, .shard = shard, .place = place});
    }
  }
  std::size_t volume = 0;
  for (auto& [box, alike] : copies) {
    boxes.push_back(box);
    volume += box.volume();
    for (std::uint32_t replica = 0; Copy& copy : alike) {
      copy.replica = replica++;
      copy.replicas = static_cast<std::uint32_t>(alike.size());
      if (only.value_or(copy.offer.source) == copy.offer.source) given.emplace_back(&box, copy);
    }
  }
  is_whole = volume == volume_of(shape);
  if (const auto pair = find_overlap(boxes)) {
    const auto held = [&](const Box& box) {
      return concat(box.text(), " in ", holdings.sources[copies[box].front().offer.source].label);
    };
    overlap = concat("has shards that overlap: ", held(pair->first), " and ", held(pair->second));
  }
}

}  // namespace shoal::layout
