// Conversions among float32, bfloat16 and float16, which round to the nearest even value as torch does.
// A NaN stays a NaN. Its other bits are not specified, as torch's own depend on the kernel that it picks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

#include "shoal/memory/vectors.h"

namespace shoal::memory {

enum class Float : std::uint8_t { kOther, kFloat32, kBfloat16, kFloat16 };

Float float_named(std::string_view dtype);
constexpr std::size_t size_of(Float type) { return type == Float::kFloat32 ? 4 : 2; }

struct Cast {
  Float to = Float::kOther;
  Float from = Float::kOther;

  [[nodiscard]] bool changes() const { return to != from; }
};

// Both sides are contiguous, at any alignment.
void convert(std::byte* to, const std::byte* from, std::size_t count, Cast cast,
             Vectors vectors = best_vectors());

}  // namespace shoal::memory
