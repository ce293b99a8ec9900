#include "shoal/memory/cast.h"

#include <bit>
#include <cstring>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "shoal/base/error.h"

// Everything passes through float32, which holds each of the others exactly.
namespace shoal::memory {
namespace {

constexpr std::uint32_t kSign = 0x8000'0000;
constexpr std::uint32_t kInfinity = 0x7f80'0000;
constexpr std::uint32_t kBfloat16Nan = 0x7fc0;
// Between the exponents' biases, 127 and 15, and between the fractions' widths, 23 and 10.
constexpr std::uint32_t kRebias = (127U - 15U) << 23U;
constexpr unsigned kFractionGap = 13;

// Drops the low bits. A carry into the exponent gives the next power of two, or infinity.
std::uint32_t round_off(std::uint32_t value, unsigned bits) {
  return (value + (1U << (bits - 1)) - 1 + ((value >> bits) & 1U)) >> bits;
}

std::uint32_t from_float16(std::uint32_t half) {
  const std::uint32_t sign = (half << 16U) & kSign;
  const std::uint32_t size = half & 0x7fffU;
  if (size >= 0x7c00) return sign | kInfinity | (size << kFractionGap);
  if (size >= 0x0400) return sign | ((size << kFractionGap) + kRebias);
  return sign | std::bit_cast<std::uint32_t>(static_cast<float>(size) * 0x1p-24F);
}

std::uint32_t to_float16(std::uint32_t single) {
  const std::uint32_t sign = (single & kSign) >> 16U;
  const std::uint32_t size = single & ~kSign;
  const std::uint32_t exponent = size >> 23U;
  if (size > kInfinity) return sign | 0x7e00U;
  if (exponent > 127 + 15) return sign | 0x7c00U;
  if (exponent >= 127 - 14) return sign | round_off(size - kRebias, kFractionGap);
  if (exponent < 127 - 25) return sign;
  return sign | round_off((size & 0x7f'ffffU) | 0x80'0000U, 126 - exponent);
}

std::uint32_t to_bfloat16(std::uint32_t single) {
  return (single & ~kSign) > kInfinity ? kBfloat16Nan : round_off(single, 16);
}

template <Float To, Float From>
void convert_each(std::byte* to, const std::byte* from, std::size_t first, std::size_t end) {
  for (std::size_t index = first; index < end; ++index) {
    std::uint32_t bits = 0;
    std::memcpy(&bits, from + (index * size_of(From)), size_of(From));
    if constexpr (From == Float::kBfloat16) bits <<= 16U;
    if constexpr (From == Float::kFloat16) bits = from_float16(bits);
    if constexpr (To == Float::kBfloat16) bits = to_bfloat16(bits);
    if constexpr (To == Float::kFloat16) bits = to_float16(bits);
    std::memcpy(to + (index * size_of(To)), &bits, size_of(To));
  }
}

#ifdef __x86_64__
template <Float From>
[[gnu::target("avx2,f16c")]] __m256 load_eight(const std::byte* from) {
  if constexpr (From == Float::kFloat32) return _mm256_loadu_ps(reinterpret_cast<const float*>(from));
  const __m128i halves = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
  if constexpr (From == Float::kFloat16) return _mm256_cvtph_ps(halves);
  return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(halves), 16));
}

template <Float To>
[[gnu::target("avx2,f16c")]] void store_eight(std::byte* to, __m256 values) {
  if constexpr (To == Float::kFloat32) {
    _mm256_storeu_ps(reinterpret_cast<float*>(to), values);
  } else if constexpr (To == Float::kFloat16) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
  } else {
    const __m256i bits = _mm256_castps_si256(values);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
    const __m256i rounded = _mm256_add_epi32(bits, _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff)));
    const __m256i is_nan = _mm256_castps_si256(_mm256_cmp_ps(values, values, _CMP_UNORD_Q));
    const __m256i halves =
        _mm256_blendv_epi8(_mm256_srli_epi32(rounded, 16), _mm256_set1_epi32(kBfloat16Nan), is_nan);
    _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                     _mm_packus_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
  }
}

// Returns how many it did.
template <Float To, Float From>
[[gnu::target("avx2,f16c")]] std::size_t convert_eights(std::byte* to, const std::byte* from,
                                                        std::size_t count) {
  std::size_t done = 0;
  for (; done + 8 <= count; done += 8)
    store_eight<To>(to + (done * size_of(To)), load_eight<From>(from + (done * size_of(From))));
  return done;
}
#endif

template <Float To, Float From>
bool convert_if(std::byte* to, const std::byte* from, std::size_t count, Cast cast,
                [[maybe_unused]] Vectors vectors) {
  if (cast.to != To || cast.from != From) return false;
  std::size_t done = 0;
#ifdef __x86_64__
  if (vectors >= Vectors::kAvx2) done = convert_eights<To, From>(to, from, count);
#endif
  convert_each<To, From>(to, from, done, count);
  return true;
}

}  // namespace

Float float_named(std::string_view dtype) {
  if (dtype == "float32") return Float::kFloat32;
  if (dtype == "bfloat16") return Float::kBfloat16;
  return dtype == "float16" ? Float::kFloat16 : Float::kOther;
}

void convert(std::byte* to, const std::byte* from, std::size_t count, Cast cast, Vectors vectors) {
  using enum Float;
  invariant(convert_if<kBfloat16, kFloat32>(to, from, count, cast, vectors) ||
                convert_if<kFloat16, kFloat32>(to, from, count, cast, vectors) ||
                convert_if<kFloat32, kBfloat16>(to, from, count, cast, vectors) ||
                convert_if<kFloat16, kBfloat16>(to, from, count, cast, vectors) ||
                convert_if<kFloat32, kFloat16>(to, from, count, cast, vectors) ||
                convert_if<kBfloat16, kFloat16>(to, from, count, cast, vectors),
            "a cast is between two different floats");
}

}  // namespace shoal::memory
