#include "shoal/layout/pattern.h"

#include <algorithm>
#include <tuple>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"

namespace shoal::layout {
namespace {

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

bool covers(std::span<const Box> boxes, const Box& wanted) {
  std::size_t covered = 0;
  for (const Box& box : boxes) {
    if (const auto shared = intersection(box, wanted)) covered += shared->volume();
  }
  return covered >= wanted.volume();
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

Pattern::Pattern(const Holdings& holdings, const Supply& supply, const Holding& target, const Kind& wanted)
    : kind(&wanted), fault(mismatch(holdings, supply.unlike, target, wanted)) {
  if (fault.empty()) fault = supply.overlap;
  if (!fault.empty()) return;
  for (std::uint32_t shard = 0; shard < wanted.shards.size(); ++shard) {
    const Box& needed = wanted.shards[shard];
    if (!supply.is_whole && !covers(supply.boxes, needed)) {
      fault = concat("has a gap: ", target.label, " needs ",
                     find_gap(needed, supply.boxes).value_or(Box{}).text(), ", which is not in ",
                     holdings.source_name);
      pieces.clear();
      return;
    }
    for (const auto& [box, copy] : supply.given) {
      auto shared = intersection(*box, needed);
      if (!shared) continue;
      pieces.push_back({.source = copy.offer.source,
                        .source_shard = copy.shard,
                        .target_shard = shard,
                        .replica = copy.replica,
                        .replicas = copy.replicas,
                        .source_kind = copy.offer.kind,
                        .box = std::move(*shared)});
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
