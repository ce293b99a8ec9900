#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "shoal/base/limits.h"
#include "shoal/memory/blob.h"
#include "shoal/memory/private_maps.h"
#include "shoal/sys/mapping.h"

namespace shoal::memory {

// One sparse file in memory that a host's processes share, so that an extent names the same bytes to all
// of them and outlives its maker. Each process allocates from its own region, so they share no lock.
// Thread-safe.
class ArenaFile {
 public:
  static constexpr std::uint32_t kRegions = 1U << 22U;

  static std::shared_ptr<ArenaFile> create();
  explicit ArenaFile(sys::Fd fd) : fd_(std::move(fd)) {}

  static Extent region(std::uint32_t index) {
    return {.offset = index * limits::kRegionBytes, .size = limits::kRegionBytes};
  }

  // Mappings are kept, because a page that was mapped before costs no fault.
  View map(Extent extent);
  [[nodiscard]] View map_private(Extent extent) const { return private_maps_->map(fd_, extent); }
  // Gives the extent's memory back to the system.
  void discard(Extent extent) const noexcept;

  [[nodiscard]] const sys::Fd& fd() const { return fd_; }

 private:
  struct Window {
    std::shared_ptr<sys::Mapping> mapping;
    std::uint64_t last_use = 0;
  };

  sys::Fd fd_;
  std::shared_ptr<PrivateMaps> private_maps_ = std::make_shared<PrivateMaps>();
  std::mutex mutex_;
  std::map<std::pair<std::uint64_t, std::uint64_t>, Window> windows_;  // by start and end
  std::uint64_t uses_ = 0;
};

}  // namespace shoal::memory
