#include "shoal/wire/mirror.h"

#include <algorithm>

namespace shoal::wire {

using limits::kFetchBlock;

Mirror::Mirror(std::shared_ptr<FramedLink> link, const BlobRef& ref,
               std::shared_ptr<memory::SparseExtent> room, std::shared_ptr<memory::ArenaFile> file, Post post)
    : Borrowed(std::move(link), ref, std::move(file), {.offset = room->offset(), .size = ref.extent.size}),
      room_(std::move(room)),
      post_(std::move(post)),
      missing_(ref.extent.size) {}

void Mirror::fetch(memory::Ranges ranges, memory::Fetched done) const {
  if (is_here()) {
    done("");
  } else {
    post_({.mirror = shared_from_this(), .ranges = std::move(ranges), .done = std::move(done)});
  }
}

std::pair<std::size_t, std::size_t> Mirror::blocks_of(memory::Extent range) const {
  const std::uint64_t start = std::min(range.offset, extent().size);
  const std::uint64_t end = start + std::min(range.size, extent().size - start);
  return {start / kFetchBlock, (start == end ? start : end + kFetchBlock - 1) / kFetchBlock};
}

memory::Ranges Mirror::take(const Order& order) const {
  blocks_.resize(blocks_of({.size = extent().size}).second);
  Waiter waiter{.spans = {}, .done = order.done};
  memory::Ranges parts;
  for (const memory::Extent range : order.ranges) {
    const auto [first, end] = waiter.spans.emplace_back(blocks_of(range));
    for (std::size_t block = first; block < end; ++block) {
      if (blocks_[block] != Block::kAbsent) continue;
      blocks_[block] = Block::kAsked;
      const std::uint64_t offset = block * kFetchBlock;
      const bool joins_last = !parts.empty() && parts.back().offset + parts.back().size == offset &&
                              parts.back().size < limits::kFetchBytes;
      if (!joins_last) parts.push_back({.offset = offset});
      parts.back().size += std::min<std::uint64_t>(kFetchBlock, extent().size - offset);
    }
  }
  std::ranges::reverse(waiter.spans);
  waiters_.push_back(std::move(waiter));
  wake_waiters();
  return parts;
}

memory::View Mirror::room_for(memory::Extent part) const {
  room_->back(part);
  return file().map({.offset = extent().offset + part.offset, .size = part.size});
}

void Mirror::note_arrived(memory::Extent part) const {
  for (auto [block, end] = blocks_of(part); block < end; ++block) blocks_[block] = Block::kHere;
  if (missing_.fetch_sub(part.size) == part.size) room_->note_whole();
  wake_waiters();
}

void Mirror::note_failed(memory::Extent part, const std::string& trouble) const {
  for (auto [block, end] = blocks_of(part); block < end; ++block) blocks_[block] = Block::kAbsent;
  for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.done(trouble);
}

void Mirror::wake_waiters() const {
  std::erase_if(waiters_, [this](Waiter& waiter) {
    for (; !waiter.spans.empty(); waiter.spans.pop_back()) {
      auto& [block, end] = waiter.spans.back();
      while (block < end && blocks_[block] == Block::kHere) ++block;
      if (block < end) return false;
    }
    waiter.done("");
    return true;
  });
}

}  // namespace shoal::wire
