#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "shoal/memory/allocator.h"
#include "shoal/wire/framed_link.h"

namespace shoal::wire {

// Room in this host's arena for another host's blob, which is filled block by block as parts are asked for.
class Mirror : NonCopyable {
 public:
  Mirror(memory::Allocator& allocator, std::uint64_t size);

  [[nodiscard]] bool is_whole() const { return missing_.load() == 0; }
  [[nodiscard]] memory::Extent extent() const { return {.offset = room_->offset(), .size = size_}; }
  [[nodiscard]] const std::shared_ptr<memory::ArenaFile>& file() const { return file_; }

  // The rest is for the object manager's thread.

  // Calls `done` once the ranges are here. Returns the parts that must now be asked for, none of them larger
  // than limits::kFetchBytes.
  memory::Ranges await(const memory::Ranges& ranges, memory::Fetched done);
  [[nodiscard]] memory::View view(memory::Extent part) const;
  // Throws an Error if there is no memory for it.
  [[nodiscard]] memory::View room_for(memory::Extent part) const;
  // With no trouble, the part is here. Otherwise it can be asked for again.
  void note_outcome(memory::Extent part, const std::string& trouble);
  // Every later wait fails so. Otherwise damage to a fetch ahead of the reader would fail nothing.
  void note_damage(std::string trouble) { damage_ = std::move(trouble); }

 private:
  enum class Block : std::uint8_t { kAbsent, kAsked, kHere };

  struct Waiter {
    std::vector<std::pair<std::size_t, std::size_t>> spans;  // of blocks; the next to come is at the back
    memory::Fetched done;
  };

  [[nodiscard]] std::pair<std::size_t, std::size_t> blocks_of(memory::Extent range) const;
  // True if it has all that it waited for, and was told.
  bool wake(Waiter& waiter) const;

  std::shared_ptr<memory::SparseExtent> room_;
  std::shared_ptr<memory::ArenaFile> file_;
  std::uint64_t size_;
  std::atomic<std::uint64_t> missing_;
  std::vector<Block> blocks_;
  std::list<Waiter> waiters_;
  std::string damage_;
};

// A blob that a link has lent to this host. The loan keeps the original, and readers see the mirror.
class MirroredBlob final : public Borrowed, public std::enable_shared_from_this<MirroredBlob> {
 public:
  using Post = std::function<void(std::shared_ptr<const MirroredBlob>, memory::Ranges, memory::Fetched)>;

  MirroredBlob(std::shared_ptr<FramedLink> link, const BlobRef& ref, std::shared_ptr<Mirror> mirror,
               Post post);

  [[nodiscard]] bool is_here() const override { return mirror_->is_whole(); }
  void fetch(memory::Ranges ranges, memory::Fetched done) const override;

  [[nodiscard]] const std::shared_ptr<Mirror>& mirror() const { return mirror_; }
  // Returns how many times it has now been passed on to other hosts.
  std::size_t note_offered() const { return ++offers_; }

 private:
  std::shared_ptr<Mirror> mirror_;
  Post post_;
  mutable std::atomic<std::size_t> offers_ = 0;
};

}  // namespace shoal::wire
