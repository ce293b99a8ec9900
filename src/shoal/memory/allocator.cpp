#include "shoal/memory/allocator.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/sys/resources.h"

namespace shoal::memory {

namespace {

// Past this the kernel would not refuse, but kill some process.
void refuse_unless_free(std::uint64_t size) {
  if (const std::uint64_t left = size < limits::kCheckedAllocation ? size : sys::available_memory();
      left < size) {
    throw Error(concat(byte_size(size), " of shared memory is needed, but the limit is the ", byte_size(left),
                       " that this machine or its cgroup has left. Send less at a time."));
  }
}

}  // namespace

SparseExtent::~SparseExtent() {
  if (!is_backed_) allocator_->file()->discard(pages_);
  const std::scoped_lock lock(allocator_->mutex_);
  (is_backed_ ? allocator_->backed_ : allocator_->unbacked_).add(pages_);
}

void SparseExtent::back(Extent part) const {
  if (is_backed_) return;
  if (part.offset % limits::kCheckedAllocation < part.size)
    refuse_unless_free(std::min<std::uint64_t>(limits::kCheckedAllocation, pages_.size - part.offset));
  sys::reserve(allocator_->file()->fd(), pages_.offset + part.offset,
               sys::round_up(part.size, sys::page_size()));
}

class Allocator::OwnLease final : public Lease {
 public:
  OwnLease(std::shared_ptr<Allocator> allocator, Extent pages, std::size_t size, bool scarce)
      : Lease(allocator->file(), {.offset = pages.offset, .size = size}, scarce),
        allocator_(std::move(allocator)),
        pages_(pages) {}
  ~OwnLease() override { allocator_->give_back(pages_, allocator_->backed_); }

 private:
  std::shared_ptr<Allocator> allocator_;
  Extent pages_;
};

Allocator::Allocator(std::shared_ptr<ArenaFile> file, std::uint32_t region, std::uint64_t limit)
    : file_(std::move(file)), limit_(std::min(limit, limits::kRegionBytes)) {
  invariant(region < ArenaFile::kRegions, "the region is inside the arena");
  unbacked_.add(ArenaFile::region(region));
}

Blob Allocator::allocate(std::size_t size) {
  return size <= limits::kInlineBytes ? Blob(std::string(size, '\0')) : lease(size);
}

Blob Allocator::share(Blob blob) {
  if (blob.lease() || blob.empty()) return blob;
  Blob shared = lease(blob.size());
  std::memcpy(shared.view().bytes.data(), blob.heap_bytes().data(), blob.size());
  return shared;
}

Blob Allocator::lease(std::size_t size) {
  const Extent pages = take(sys::round_up(size, sys::page_size()));
  return Blob(std::make_shared<OwnLease>(shared_from_this(), pages, size, usage().leased > limit_ / 2));
}

std::shared_ptr<SparseExtent> Allocator::set_aside(std::size_t size) {
  size = sys::round_up(size, sys::page_size());
  const std::scoped_lock lock(mutex_);
  const std::optional<Extent> used = backed_.take(size);
  least_cached_ = std::min(least_cached_, backed_.bytes());
  if (!used && backed_.bytes() > limits::kCachedBytes) keep_cached(0);
  const std::optional<Extent> pages = used ? used : unbacked_.take(size);
  if (!pages) throw Error(concat("no ", byte_size(size), " of this process's shared memory are contiguous"));
  return std::make_shared<SparseExtent>(shared_from_this(), *pages, used.has_value());
}

Extent Allocator::take(std::uint64_t size) {
  std::unique_lock lock(mutex_);
  if (size > limit_ - usage_.leased) {
    throw Error(concat(byte_size(size), " of shared memory is needed, but this process has ",
                       byte_size(usage_.leased), " in use and its limit is ", byte_size(limit_),
                       " (SHOAL_SHARED_MEMORY_MIB). Send less at a time, or drop futures that are done."));
  }
  std::optional<Extent> extent = backed_.take(size);
  least_cached_ = std::min(least_cached_, backed_.bytes());
  const bool fresh = !extent;
  if (fresh) {
    if (backed_.bytes() > std::min(limits::kCachedBytes, limit_ - usage_.leased - size)) keep_cached(0);
    refuse_unless_free(size);
    extent = unbacked_.take(size);
  }
  if (!extent) throw Error(concat("no ", byte_size(size), " of this process's shared memory are contiguous"));
  usage_.leased += size;
  usage_.ever_allocated += size;
  lock.unlock();

  try {
    if (fresh) sys::reserve(file_->fd(), extent->offset, size);
  } catch (const Error&) {
    give_back(*extent, unbacked_);
    throw;
  }
  return *extent;
}

void Allocator::give_back(Extent extent, FreeList& list) {
  const std::scoped_lock lock(mutex_);
  usage_.leased -= extent.size;
  list.add(extent);
}

Time Allocator::trim_if_due(Time now) {
  const std::scoped_lock lock(mutex_);
  if (now < next_trim_) return next_trim_;
  keep_cached(backed_.bytes() - least_cached_);
  return next_trim_ = now + limits::kCacheLifetime;
}

void Allocator::trim() {
  const std::scoped_lock lock(mutex_);
  keep_cached(0);
}

void Allocator::keep_cached(std::uint64_t bytes) {
  least_cached_ = bytes;
  for (const Extent extent : backed_.take_all()) {
    const std::uint64_t kept = std::min(extent.size, bytes);
    const Extent rest{.offset = extent.offset + kept, .size = extent.size - kept};
    bytes -= kept;
    backed_.add({.offset = extent.offset, .size = kept});
    file_->discard(rest);
    unbacked_.add(rest);
  }
}

Allocator::Usage Allocator::usage() const {
  const std::scoped_lock lock(mutex_);
  Usage usage = usage_;
  usage.cached = backed_.bytes();
  return usage;
}

}  // namespace shoal::memory
