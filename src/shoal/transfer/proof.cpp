#include "shoal/transfer/proof.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>

#include "shoal/memory/footprint.h"
#include "shoal/transfer/copy_engine.h"

namespace shoal::transfer {
namespace {

using layout::Reshard;

constexpr std::size_t kWholeBoxes = std::numeric_limits<std::size_t>::max();
constexpr std::uint64_t kGolden = 0x9e37'79b9'7f4a'7c15U;

std::uint64_t scrambled(std::uint64_t value) { return (value ^ (value >> 32U)) * kGolden; }

// Calls `visit` with the source and the target of each of this end's lanes, in order.
template <class Visit>
void for_each_lane(const Reshard& plan, bool is_source, const Visit& visit) {
  const std::size_t lanes = (is_source ? plan.holdings().targets : plan.holdings().sources).size();
  for (std::uint32_t lane = 0; lane < lanes; ++lane)
    visit(is_source ? plan.index() : lane, is_source ? lane : plan.index(), lane);
}

template <class Word>
void unify_nans(std::span<std::byte> bytes, Word infinity) {
  constexpr Word kMagnitude = std::numeric_limits<Word>::max() >> 1U;
  for (std::size_t at = 0; at < bytes.size(); at += sizeof(Word)) {
    Word word = 0;
    std::memcpy(&word, &bytes[at], sizeof word);
    word = (word & kMagnitude) > infinity ? kMagnitude : word;
    std::memcpy(&bytes[at], &word, sizeof word);
  }
}

// The bits of a NaN that has been cast depend on the kernel that did it.
void unify_nans(std::span<std::byte> bytes, memory::Cast cast) {
  if (!cast.changes()) return;
  if (cast.to == memory::Float::kFloat32) {
    unify_nans<std::uint32_t>(bytes, 0x7f80'0000);
  } else {
    unify_nans<std::uint16_t>(bytes, cast.to == memory::Float::kBfloat16 ? 0x7f80 : 0x7c00);
  }
}

}  // namespace

SpotCheck::SpotCheck(std::shared_ptr<const Reshard> plan, Reshard::Side side)
    : plan_(std::move(plan)), is_source_(side == Reshard::Side::kSource) {
  per_lane_ = sample_layout(plan_->holdings()).bytes_each / sizeof(std::uint32_t);
  for_each_lane(*plan_, is_source_, [this](auto... lane) { pick(lane...); });
  std::ranges::sort(spots_, {}, [](const Spot& spot) { return std::pair(spot.tensor, spot.slot); });
}

// The spots are spread evenly over the lane's boxes, and lie anywhere in theirs.
void SpotCheck::pick(std::uint32_t source, std::uint32_t target, std::uint32_t lane) {
  digests_.resize((lane + 1) * per_lane_);
  std::size_t boxes = 0;
  for (layout::Segments walk(*plan_, source, target, kWholeBoxes); walk.current() != nullptr; walk.advance())
    ++boxes;
  layout::Segments walk(*plan_, source, target, kWholeBoxes);
  for (std::size_t number = 0, box = 0; number < per_lane_ && boxes > 0; ++number) {
    for (; box < number * boxes / per_lane_; ++box) walk.advance();
    const layout::Segment& segment = *walk.current();
    Spot& spot = spots_.emplace_back(Spot{.tensor = segment.tensor,
                                          .shard = is_source_ ? segment.source_shard : segment.target_shard,
                                          .index = is_source_ ? segment.from : segment.to,
                                          .slot = static_cast<std::uint32_t>((lane * per_lane_) + number),
                                          .cast = CopyEngine::cast_of(segment)});
    std::uint64_t random = number + 1;
    for (std::size_t axis = 0; axis < spot.index.size(); ++axis)
      spot.index[axis] += ((random = scrambled(random)) >> 16U) % segment.extent[axis];
  }
}

void SpotCheck::begin(const std::vector<Shards>& tensors) {
  std::ranges::fill(digests_, 0);
  for (const Spot& spot : spots_) {
    if (!tensors.at(spot.tensor).empty()) read(spot, tensors[spot.tensor]);
  }
}

void SpotCheck::read(std::uint32_t tensor, const Shards& shards) {
  for (const Spot& spot : std::ranges::equal_range(spots_, tensor, {}, &Spot::tensor)) read(spot, shards);
}

void SpotCheck::read(const Spot& spot, const Shards& shards) {
  const memory::Array& shard = shards.at(spot.shard);
  const std::byte* element = shard.data;
  for (std::size_t axis = 0; axis < spot.index.size(); ++axis) {
    if (spot.index[axis] >= shard.shape.at(axis)) throw BadInput("a tensor is not as it was planned");
    element += static_cast<std::ptrdiff_t>(spot.index[axis]) * shard.strides.at(axis);
  }
  note(spot, element, shard.item_size);
}

void SpotCheck::put(const std::vector<std::size_t>& spots, const memory::Array& elements) {
  if (elements.bytes() != spots.size() * elements.item_size) throw BadInput("each spot needs one element");
  for (std::size_t index = 0; index < spots.size(); ++index)
    note(spots_.at(spots[index]), elements.data + (index * elements.item_size), elements.item_size);
}

void SpotCheck::note(const Spot& spot, const std::byte* element, std::size_t size) {
  std::array<std::byte, sizeof(float)> converted{};
  if (spot.cast.changes()) {
    size = memory::size_of(spot.cast.to);
    const memory::Cast cast{.to = spot.cast.to, .from = is_source_ ? spot.cast.from : spot.cast.to};
    if (cast.changes()) {
      memory::convert(converted.data(), element, 1, cast);
    } else {
      std::memcpy(converted.data(), element, size);
    }
    unify_nans(std::span(converted).first(size), spot.cast);
    element = converted.data();
  }
  std::uint64_t digest = 0;
  for (const std::byte byte : std::span(element, size))
    digest = scrambled(digest + std::to_integer<unsigned>(byte) + 1);
  digests_[spot.slot] = static_cast<std::uint32_t>(digest >> 32U) | 1U;
}

std::string_view SpotCheck::digests() const {
  return {reinterpret_cast<const char*>(digests_.data()), digests_.size() * sizeof(std::uint32_t)};
}

SampleLayout SpotCheck::sample_layout(const layout::Holdings& holdings) {
  const std::size_t most_lanes = std::max(holdings.sources.size(), holdings.targets.size());
  const std::size_t spots = std::clamp(std::bit_floor(limits::kCheckedInAll / most_lanes),
                                       limits::kFewestChecked, limits::kMostChecked);
  return {.targets = holdings.targets.size(), .bytes_each = spots * sizeof(std::uint32_t)};
}

std::optional<SpotCheck::Mismatch> SpotCheck::compare(const std::vector<std::string>& by_source) const {
  for (const Spot& spot : spots_) {
    const auto source = static_cast<std::uint32_t>(spot.slot / per_lane_);
    const std::string& sent = by_source.at(source);
    if (sent.size() < bytes_of_a_source()) throw Error("a sender's samples are damaged");
    std::uint32_t theirs = 0;
    std::memcpy(&theirs, &sent[spot.slot % per_lane_ * sizeof theirs], sizeof theirs);
    if (const std::uint32_t own = digests_[spot.slot]; own != 0 && theirs != 0 && own != theirs)
      return Mismatch{.tensor = spot.tensor, .source = source};
  }
  return std::nullopt;
}

Checksums::Checksums(std::shared_ptr<const Reshard> plan, Reshard::Side side)
    : plan_(std::move(plan)), is_source_(side == Reshard::Side::kSource) {
  for_each_lane(*plan_, is_source_,
                [this](std::uint32_t source, std::uint32_t target, std::uint32_t /*lane*/) {
                  walks_.emplace_back(*plan_, source, target, limits::kChecksumBytes);
                });
  sums_.resize(walks_.size());
}

void Checksums::add(std::uint32_t tensor, const Shards& shards) {
  for (std::size_t lane = 0; lane < walks_.size(); ++lane) {
    layout::Segments& walk = walks_[lane];
    for (; walk.current() != nullptr && walk.current()->tensor == tensor; walk.advance()) {
      const layout::Segment& segment = *walk.current();
      const memory::Cast cast = CopyEngine::cast_of(segment);
      scratch_.resize(segment.bytes());
      memory::copy(CopyEngine::packed(segment, scratch_.data()),
                   CopyEngine::part_of(shards, segment, is_source_),
                   {.cast = is_source_ ? cast : memory::Cast{}});
      unify_nans(scratch_, cast);
      Sums& sums = sums_[lane];
      if (sums.empty() || sums.back().first != tensor) sums.emplace_back(tensor, 0);
      sums.back().second =
          scrambled(sums.back().second) +
          memory::checksum({.data = scratch_.data(), .shape = {scratch_.size()}, .strides = {1}});
    }
  }
}

}  // namespace shoal::transfer
