#pragma once

#include <cstddef>

#include "shoal/memory/vectors.h"

namespace shoal::memory {

// memcpy that writes past the cache, which spares reading each line of a cold target first.
void stream_copy(std::byte* to, const std::byte* from, std::size_t size, Vectors vectors = best_vectors());

// memcpy, tuned for copies larger than the cache that another process will read. One core cannot fill the
// memory bus, so a second thread helps for the length of such a copy; a process has at most one.
void bulk_copy(std::byte* to, const std::byte* from, std::size_t size);

}  // namespace shoal::memory
