#include "shoal/layout/pattern.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "shoal/base/limits.h"
#include "shoal/base/ranges.h"
#include "shoal/base/text.h"

namespace shoal::layout {
namespace {

struct Replica {
  Offer offer;
  std::uint32_t shard;
};

bool is_castable(const Kind& kind) {
  return kind.dtype == "float32" || kind.dtype == "bfloat16" || kind.dtype == "float16";
}

std::string text_of(const Kind& kind, const Holding& holding) {
  std::string sizes;
  for (const std::size_t size : kind.shape) sizes += concat(sizes.empty() ? "" : ", ", size);
  return concat(kind.dtype, " [", sizes, "] in ", holding.label);
}

std::string mismatch(const Holdings& holdings, std::span<const Offer> offers, const Holding& target,
                     const Kind& wanted) {
  const auto offered = [&](const Offer& offer) {
    return text_of(*offer.kind, holdings.sources[offer.source]);
  };
  for (const Offer& offer : offers) {
    const Kind& kind = *offer.kind;
    const bool is_same_type = kind.dtype == wanted.dtype && kind.item_size == wanted.item_size;
    if (kind.shape != wanted.shape || !(is_same_type || (is_castable(kind) && is_castable(wanted))))
      return concat("is ", offered(offer), " but ", text_of(wanted, target));
    if (kind.dtype != offers.front().kind->dtype)
      return concat("is ", offered(offers.front()), " but ", offered(offer));
  }
  return "";
}

}  // namespace

std::optional<Box> Piece::share(std::size_t rotation) const {
  if (replicas == 1) return box;
  // Along the outermost axis that can be cut, so that rows stay whole.
  const auto axis = std::ranges::find_if(box.extent, [](std::size_t size) { return size > 1; });
  const std::size_t length = axis == box.extent.end() ? 1 : *axis;
  const std::size_t parts =
      std::clamp<std::size_t>(box.volume() * source_kind->item_size / limits::kSmallestShare, 1,
                              std::min<std::size_t>(replicas, length));
  const std::size_t part = (replica + (rotation * parts)) % replicas;
  if (part >= parts) return std::nullopt;
  Box own = box;
  if (parts > 1) {
    const auto index = static_cast<std::size_t>(axis - box.extent.begin());
    own.offset[index] += length * part / parts;
    own.extent[index] = (length * (part + 1) / parts) - (length * part / parts);
  }
  return own;
}

Pattern::Pattern(const Holdings& holdings, std::span<const Offer> offers, const Holding& target,
                 const Kind& wanted, std::optional<std::uint32_t> only)
    : kind(&wanted), fault(mismatch(holdings, offers, target, wanted)) {
  if (!fault.empty()) return;
  std::map<Box, std::vector<Replica>> replicas_of;
  for (const Offer& offer : offers) {
    for (std::uint32_t shard = 0; shard < offer.kind->shards.size(); ++shard) {
      if (const Box& box = offer.kind->shards[shard]; box.volume() > 0)
        replicas_of[box].push_back({.offer = offer, .shard = shard});
    }
  }
  const std::vector<Box> boxes = transformed(replicas_of, [](const auto& entry) { return entry.first; });
  if (const auto overlap = find_overlap(boxes)) {
    const auto held = [&](const Box& box) {
      return concat(box.text(), " in ", holdings.sources[replicas_of[box].front().offer.source].label);
    };
    fault = concat("has shards that overlap: ", held(overlap->first), " and ", held(overlap->second));
    return;
  }

  for (std::uint32_t shard = 0; shard < wanted.shards.size(); ++shard) {
    std::size_t covered = 0;
    for (const auto& [box, replicas] : replicas_of) {
      const auto shared = intersection(box, wanted.shards[shard]);
      if (!shared) continue;
      covered += shared->volume();
      for (std::uint32_t index = 0; index < replicas.size(); ++index) {
        const Offer& offer = replicas[index].offer;
        if (only.value_or(offer.source) != offer.source) continue;
        pieces.push_back({.source = offer.source,
                          .source_shard = replicas[index].shard,
                          .target_shard = shard,
                          .replica = index,
                          .replicas = static_cast<std::uint32_t>(replicas.size()),
                          .source_kind = offer.kind,
                          .box = *shared});
      }
    }
    if (covered < wanted.shards[shard].volume()) {
      fault = concat("has a gap: ", target.label, " needs ",
                     find_gap(wanted.shards[shard], boxes).value_or(Box{}).text(), ", which is not in ",
                     holdings.source_name);
      return;
    }
  }
  std::ranges::sort(pieces, {}, [](const Piece& piece) {
    return std::tie(piece.source, piece.target_shard, piece.source_shard);
  });
}

std::span<const Piece> Pattern::pieces_from(std::uint32_t source) const {
  const auto found = std::ranges::equal_range(pieces, source, {}, &Piece::source);
  return {found.begin(), found.end()};
}

}  // namespace shoal::layout
