#pragma once

#include <cstdint>

namespace shoal::memory {

// Which kernels to run. Each level may use those below it.
enum class Vectors : std::uint8_t { kBaseline, kAvx2, kAvx512 };

// The widest that this processor has.
inline Vectors best_vectors() {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2"))
    return __builtin_cpu_supports("avx512f") ? Vectors::kAvx512 : Vectors::kAvx2;
#endif
  return Vectors::kBaseline;
}

}  // namespace shoal::memory
