#include "shoal/memory/delta.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <limits>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "shoal/base/error.h"

namespace shoal::memory {
namespace {

using Gap = std::uint16_t;
constexpr std::size_t kLongestGap = std::numeric_limits<Gap>::max();
constexpr std::size_t kMaskBytes = 64;

// A bit for each byte that differs.
std::uint64_t differences(const std::byte* left, const std::byte* right, std::size_t size) {
  if (std::memcmp(left, right, size) == 0) return 0;
  std::uint64_t mask = 0;
  for (std::size_t at = 0; at < size; ++at) mask |= static_cast<std::uint64_t>(left[at] != right[at]) << at;
  return mask;
}

#ifdef __x86_64__
[[gnu::target("avx2")]] std::uint64_t differences_avx2(const std::byte* left, const std::byte* right) {
  std::uint64_t same = 0;
  for (std::size_t at = 0; at < kMaskBytes; at += sizeof(__m256i)) {
    const __m256i equal = _mm256_cmpeq_epi8(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(left + at)),
                                            _mm256_loadu_si256(reinterpret_cast<const __m256i*>(right + at)));
    same |= std::uint64_t{static_cast<std::uint32_t>(_mm256_movemask_epi8(equal))} << at;
  }
  return ~same;
}
#endif

std::uint64_t differences(const std::byte* left, const std::byte* right, std::size_t size,
                          [[maybe_unused]] Vectors vectors) {
#ifdef __x86_64__
  if (size == kMaskBytes && vectors >= Vectors::kAvx2) return differences_avx2(left, right);
#endif
  return differences(left, right, size);
}

template <std::size_t Item>
std::optional<std::size_t> make(std::span<std::byte> delta, std::span<std::byte> before,
                                std::span<const std::byte> now, Vectors vectors) {
  constexpr std::uint64_t kBitsOfItem = (std::uint64_t{1} << Item) - 1;
  std::size_t written = 0;
  std::size_t next = 0;
  for (std::size_t block = 0; block < now.size(); block += kMaskBytes) {
    std::uint64_t mask =
        differences(&before[block], &now[block], std::min(kMaskBytes, now.size() - block), vectors);
    while (mask != 0) {
      const std::size_t at = static_cast<std::size_t>(std::countr_zero(mask)) / Item * Item;
      mask &= ~(kBitsOfItem << at);
      // Unchanged elements bridge a gap that is too long.
      for (const std::size_t changed = (block + at) / Item; next <= changed; ++next) {
        if (written + sizeof(Gap) + Item >= delta.size()) return std::nullopt;
        const auto gap = static_cast<Gap>(std::min(changed - next, kLongestGap));
        next += gap;
        std::memcpy(&delta[written], &gap, sizeof gap);
        std::memcpy(&delta[written + sizeof gap], &now[next * Item], Item);
        std::memcpy(&before[next * Item], &now[next * Item], Item);
        written += sizeof gap + Item;
      }
    }
  }
  return written;
}

}  // namespace

std::optional<std::size_t> make_delta(std::span<std::byte> delta, std::span<std::byte> before,
                                      std::span<const std::byte> now, std::size_t item_size,
                                      Vectors vectors) {
  std::optional<std::size_t> written;
  if (item_size == 1) written = make<1>(delta, before, now, vectors);
  if (item_size == 2) written = make<2>(delta, before, now, vectors);
  if (item_size == 4) written = make<4>(delta, before, now, vectors);
  if (item_size == 8) written = make<8>(delta, before, now, vectors);
  if (!written) std::ranges::copy(now, before.begin());
  return written;
}

void apply_delta(std::span<std::byte> array, std::span<const std::byte> delta, std::size_t item_size) {
  const std::size_t entry = sizeof(Gap) + item_size;
  if (delta.size() % entry != 0) throw Error("a delta is cut short");
  for (std::size_t read = 0, at = 0; read < delta.size(); read += entry, at += item_size) {
    Gap gap = 0;
    std::memcpy(&gap, &delta[read], sizeof gap);
    at += gap * item_size;
    if (at >= array.size()) throw Error("a delta reaches past its array");
    std::memcpy(&array[at], &delta[read + sizeof gap], item_size);
  }
}

}  // namespace shoal::memory
