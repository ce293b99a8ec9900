// Questions about the bytes that a strided array covers.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "shoal/memory/copy.h"

namespace shoal::memory {

// Two of the arrays that share a byte, or one twice if its own elements do. Reads none of them. Views that
// interleave in more than limits::kOverlapRuns runs are not compared.
std::optional<std::pair<std::size_t, std::size_t>> find_overlap(std::span<const Array> arrays);

// Changes if an element does, and otherwise only with the strides. It is no defence against an adversary.
std::uint64_t checksum(const Array& array);

// A few places, spread over that many elements in row-major order. Few elements are all taken, in order.
std::vector<std::size_t> sample_places(std::size_t elements);
// A digest of the elements at those places, whatever the strides.
std::uint64_t sample(const Array& array);

}  // namespace shoal::memory
