#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <mutex>

#include "shoal/memory/blob.h"
#include "shoal/sys/mapping.h"

namespace shoal::memory {

// Copy-on-write views of a file. Mapping and unmapping a page costs about as much as reading it, so a view
// that nobody wrote to is kept for the next payload in that place. Thread-safe.
class PrivateMaps : public std::enable_shared_from_this<PrivateMaps> {
 public:
  View map(const sys::Fd& file, Extent extent);

 private:
  struct Entry {
    Extent extent;
    sys::Mapping mapping;
  };

  std::unique_ptr<Entry> take(Extent extent);
  void keep_if_unwritten(std::unique_ptr<Entry> entry, std::size_t used_bytes) noexcept;

  std::mutex mutex_;
  std::list<std::unique_ptr<Entry>> kept_;  // the latest first
  std::uint64_t kept_bytes_ = 0;
};

}  // namespace shoal::memory
