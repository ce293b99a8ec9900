#pragma once

#include <cstddef>
#include <cstdint>

namespace shoal::memory {

enum class Vectors : std::uint8_t { kBaseline, kAvx512 };

// The widest that this processor has.
Vectors best_vectors();

// memcpy, tuned for copies larger than the cache that another process will read. One core cannot fill the
// memory bus, so a second thread helps for the length of such a copy; a process has at most one.
void bulk_copy(std::byte* to, const std::byte* from, std::size_t size, Vectors vectors = best_vectors());

}  // namespace shoal::memory
