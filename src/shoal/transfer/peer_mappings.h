// Tensors that a sender has in shared memory are lent: receivers copy straight out of them.
#pragma once

#include <map>
#include <string>
#include <unordered_map>
#include <vector>

#include "shoal/base/ranges.h"
#include "shoal/memory/copy.h"
#include "shoal/sys/shared_regions.h"

namespace shoal::transfer {

// A tensor's shards, by its number in the plan. Empty where none are bound.
using Shards = std::vector<memory::Array>;

// What a sender offers, as it is written in its EndMemory.
struct SharedTensors {
  struct Shard {
    std::uint32_t range = 0;
    std::uint64_t offset = 0;
    std::uint64_t item_size = 0;
    std::vector<std::size_t> shape{};
    std::vector<std::ptrdiff_t> strides{};
    static auto fields(auto& self) {
      return std::tie(self.range, self.offset, self.item_size, self.shape, self.strides);
    }
  };

  struct Tensor {
    std::uint32_t number = 0;
    std::vector<Shard> shards{};  // none if it is on a device, and the caller moves it
    static auto fields(auto& self) { return std::tie(self.number, self.shards); }
  };

  // Adds those of the tensors that lie wholly in shared memory.
  void add_shared(const std::vector<Shards>& bound);

  std::vector<sys::FileRange> ranges{};
  std::vector<Tensor> tensors{};
  std::string about_devices{};  // the callers' own
  static auto fields(auto& self) { return std::tie(self.ranges, self.tensors, self.about_devices); }
};

// A receiver's view of what one sender lends. Mappings are kept for as long as they are offered again.
class PeerMappings {
 public:
  // Throws an Error if the memory cannot be mapped.
  void take(pid_t owner, const SharedTensors& note);
  // Null if it is not lent.
  [[nodiscard]] const Shards* find(std::uint32_t tensor) const { return find_in(tensors_, tensor); }
  [[nodiscard]] bool empty() const { return tensors_.empty(); }

 private:
  std::map<sys::FileRange, sys::Mapping> mappings_;
  std::unordered_map<std::uint32_t, Shards> tensors_;
};

}  // namespace shoal::transfer
