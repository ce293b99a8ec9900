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
class Mirror final : public Borrowed, public std::enable_shared_from_this<Mirror> {
 public:
  struct Order {
    std::shared_ptr<const Mirror> mirror;
    memory::Ranges ranges;
    memory::Fetched done;
  };
  using Post = std::function<void(Order)>;

  Mirror(std::shared_ptr<FramedLink> link, const BlobRef& ref, std::shared_ptr<memory::SparseExtent> room,
         std::shared_ptr<memory::ArenaFile> file, Post post);

  [[nodiscard]] bool is_here() const override { return missing_.load() == 0; }
  void fetch(memory::Ranges ranges, memory::Fetched done) const override;

  // The rest is for the object manager's thread.

  // Returns the parts that must now be asked for, none of them larger than limits::kFetchBytes.
  memory::Ranges take(const Order& order) const;
  // Throws an Error if there is no memory for it.
  [[nodiscard]] memory::View room_for(memory::Extent part) const;
  void note_arrived(memory::Extent part) const;
  // It can be asked for again.
  void note_failed(memory::Extent part, const std::string& trouble) const;

 private:
  enum class Block : std::uint8_t { kAbsent, kAsked, kHere };

  struct Waiter {
    std::vector<std::pair<std::size_t, std::size_t>> spans;  // of blocks; the next to come is at the back
    memory::Fetched done;
  };

  [[nodiscard]] std::pair<std::size_t, std::size_t> blocks_of(memory::Extent range) const;
  void wake_waiters() const;

  std::shared_ptr<memory::SparseExtent> room_;
  Post post_;
  mutable std::atomic<std::uint64_t> missing_;
  mutable std::vector<Block> blocks_;
  mutable std::list<Waiter> waiters_;
};

}  // namespace shoal::wire
