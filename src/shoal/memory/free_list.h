#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "shoal/memory/blob.h"

namespace shoal::memory {

// Free extents. Neighbours merge, and the smallest that fits is used first.
class FreeList {
 public:
  void add(Extent extent);
  std::optional<Extent> take(std::uint64_t size);
  std::vector<Extent> take_all();

  [[nodiscard]] std::uint64_t bytes() const { return bytes_; }

 private:
  void remove(Extent extent);

  std::map<std::uint64_t, std::uint64_t> size_by_offset_;
  std::set<std::pair<std::uint64_t, std::uint64_t>> by_size_;  // size, offset
  std::uint64_t bytes_ = 0;
};

}  // namespace shoal::memory
