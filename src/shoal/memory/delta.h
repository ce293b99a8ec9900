// The changed elements of a contiguous array. Each is a 16-bit count of the elements passed over since the
// last one, and then its bytes. Elements are compared as bytes, so zeros' signs and NaNs' payloads count.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "shoal/memory/vectors.h"

namespace shoal::memory {

// Returns the bytes that it wrote to `delta`, which has the size of `now`; or nothing if that is too few, and
// the array is better sent whole. Either way `before` ends up equal to `now`.
std::optional<std::size_t> make_delta(std::span<std::byte> delta, std::span<std::byte> before,
                                      std::span<const std::byte> now, std::size_t item_size,
                                      Vectors vectors = best_vectors());

// Throws an Error if the delta does not fit the array.
void apply_delta(std::span<std::byte> array, std::span<const std::byte> delta, std::size_t item_size);

}  // namespace shoal::memory
