#include "shoal/wire/mirror.h"

#include <algorithm>

namespace shoal::wire {

using limits::kFetchBlock;

Mirror::Mirror(memory::Allocator& allocator, std::uint64_t size)
    : room_(allocator.set_aside(size)), file_(allocator.file()), size_(size), missing_(size) {}

std::pair<std::size_t, std::size_t> Mirror::blocks_of(memory::Extent range) const {
  const std::uint64_t start = std::min(range.offset, size_);
  const std::uint64_t end = start + std::min(range.size, size_ - start);
  return {start / kFetchBlock, (start == end ? start : end + kFetchBlock - 1) / kFetchBlock};
}

memory::Ranges Mirror::await(const memory::Ranges& ranges, memory::Fetched done) {
  if (!damage_.empty()) {
    done(damage_);
    return {};
  }
  blocks_.resize(blocks_of({.size = size_}).second);
  Waiter waiter{.spans = {}, .done = std::move(done)};
  memory::Ranges parts;
  for (const memory::Extent range : ranges) {
    const auto [first, end] = waiter.spans.emplace_back(blocks_of(range));
    for (std::size_t block = first; block < end; ++block) {
      if (blocks_[block] != Block::kAbsent) continue;
      blocks_[block] = Block::kAsked;
      const std::uint64_t offset = block * kFetchBlock;
      const bool joins_last = !parts.empty() && parts.back().offset + parts.back().size == offset &&
                              parts.back().size < limits::kFetchBytes;
      if (!joins_last) parts.push_back({.offset = offset});
      parts.back().size += std::min<std::uint64_t>(kFetchBlock, size_ - offset);
    }
  }
  std::ranges::reverse(waiter.spans);
  if (!wake(waiter)) waiters_.push_back(std::move(waiter));
  return parts;
}

memory::View Mirror::view(memory::Extent part) const {
  return file_->map({.offset = room_->offset() + part.offset, .size = part.size});
}

memory::View Mirror::room_for(memory::Extent part) const {
  room_->back(part);
  return view(part);
}

void Mirror::note_outcome(memory::Extent part, const std::string& trouble) {
  for (auto [block, end] = blocks_of(part); block < end; ++block)
    blocks_[block] = trouble.empty() ? Block::kHere : Block::kAbsent;
  if (!trouble.empty()) {
    for (const Waiter& waiter : std::exchange(waiters_, {})) waiter.done(trouble);
    return;
  }
  if (missing_.fetch_sub(part.size) == part.size) room_->note_whole();
  std::erase_if(waiters_, [this](Waiter& waiter) { return wake(waiter); });
}

bool Mirror::wake(Waiter& waiter) const {
  for (; !waiter.spans.empty(); waiter.spans.pop_back()) {
    auto& [block, end] = waiter.spans.back();
    while (block < end && blocks_[block] == Block::kHere) ++block;
    if (block < end) return false;
  }
  waiter.done("");
  return true;
}

MirroredBlob::MirroredBlob(std::shared_ptr<FramedLink> link, const BlobRef& ref,
                           std::shared_ptr<Mirror> mirror, Post post)
    : Borrowed(std::move(link), ref, mirror->file(), mirror->extent()),
      mirror_(std::move(mirror)),
      post_(std::move(post)) {}

void MirroredBlob::fetch(memory::Ranges ranges, memory::Fetched done) const {
  if (is_here()) {
    done("");
  } else {
    post_(shared_from_this(), std::move(ranges), std::move(done));
  }
}

}  // namespace shoal::wire
