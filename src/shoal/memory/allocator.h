#pragma once

#include <cstdint>
#include <memory>
#include <mutex>

#include "shoal/base/clock.h"
#include "shoal/base/noncopyable.h"
#include "shoal/memory/arena_file.h"
#include "shoal/memory/free_list.h"

namespace shoal::memory {

class Allocator;

// Room for a blob of which only parts may ever be written. One thread at a time.
class SparseExtent : NonCopyable {
 public:
  SparseExtent(std::shared_ptr<Allocator> allocator, Extent pages, bool is_backed)
      : allocator_(std::move(allocator)), pages_(pages), is_backed_(is_backed) {}
  ~SparseExtent();

  [[nodiscard]] std::uint64_t offset() const { return pages_.offset; }
  // Before a part is written. Throws an Error if there is no memory for it.
  void back(Extent part) const;
  void note_whole() { is_backed_ = true; }

 private:
  std::shared_ptr<Allocator> allocator_;
  Extent pages_;
  bool is_backed_;
};

// Allocates blobs from one process's region of the arena. Fresh pages are many times slower to write than
// used ones, so freed extents keep their memory for a while. Thread-safe.
class Allocator : public std::enable_shared_from_this<Allocator> {
 public:
  struct Usage {
    std::uint64_t leased = 0;
    std::uint64_t cached = 0;
    std::uint64_t ever_allocated = 0;
  };

  // `limit` bounds the bytes that are leased at one time.
  Allocator(std::shared_ptr<ArenaFile> file, std::uint32_t region,
            std::uint64_t limit = limits::kRegionBytes);

  // Small blobs come from the heap. Throws an Error with the size and the limit if there is no room.
  Blob allocate(std::size_t size);
  // The same bytes in the arena, however few, so that a frame carries only their address.
  Blob share(Blob blob);
  // This is not counted against the limit, since it may never take any memory.
  std::shared_ptr<SparseExtent> set_aside(std::size_t size);
  // Once in limits::kCacheLifetime, gives back as much cached memory as has sat unused since the last trim.
  // Returns when to come again.
  Time trim_if_due(Time now);
  void trim();

  [[nodiscard]] Usage usage() const;
  [[nodiscard]] const std::shared_ptr<ArenaFile>& file() const { return file_; }

 private:
  friend class SparseExtent;
  class OwnLease;

  Blob lease(std::size_t size);
  Extent take(std::uint64_t size);
  void give_back(Extent extent, FreeList& list);
  void keep_cached(std::uint64_t bytes);

  std::shared_ptr<ArenaFile> file_;
  std::uint64_t limit_;
  mutable std::mutex mutex_;
  FreeList backed_;
  FreeList unbacked_;
  Usage usage_;
  std::uint64_t least_cached_ = 0;  // since the last trim
  Time next_trim_;
};

}  // namespace shoal::memory
