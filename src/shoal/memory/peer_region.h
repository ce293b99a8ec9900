#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "shoal/memory/arena_file.h"

namespace shoal::memory {

// Another process's region, looked after by the process that will outlive it. When the owner dies, what is
// still in use here stays and the rest is given back. Thread-safe.
class PeerRegion {
 public:
  PeerRegion(std::shared_ptr<ArenaFile> file, std::uint32_t region)
      : file_(std::move(file)), region_(ArenaFile::region(region)) {}

  // Extents outside the region are ignored.
  void hold(Extent extent);
  void release(Extent extent);
  void owner_died();

 private:
  std::shared_ptr<ArenaFile> file_;
  Extent region_;
  std::mutex mutex_;
  std::multimap<std::uint64_t, std::uint64_t> held_;  // size by offset
  bool orphaned_ = false;
};

}  // namespace shoal::memory
