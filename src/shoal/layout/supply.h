// What the sources hold of all the tensors that they lay out in one way. It is worked out once, however many
// targets want those.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/layout/holdings.h"

namespace shoal::layout {

struct Offer {
  std::uint32_t source = 0;
  const Kind* kind = nullptr;
};

struct Supply : NonCopyable {
  // One source's copy of a box.
  struct Copy {
    Offer offer;
    std::uint32_t shard = 0;
    std::uint32_t place = 0;  // among all the offers' shards, from 1
    std::uint32_t replica = 0;
    std::uint32_t replicas = 1;
  };

  // `offers` is in the order of its sources, and not empty. With `only`, `given` has no other source's.
  Supply(const Holdings& holdings, std::span<const Offer> offers, std::optional<std::uint32_t> only);

  std::vector<Offer> unlike;  // the first of each dtype and shape
  // The rest is empty unless all offers have one shape.
  std::map<Box, std::vector<Copy>> copies;
  std::vector<Box> boxes;
  std::vector<std::pair<const Box*, Copy>> given;
  std::string overlap;    // as a pattern's fault
  bool is_whole = false;  // so no target can find a gap
};

}  // namespace shoal::layout
