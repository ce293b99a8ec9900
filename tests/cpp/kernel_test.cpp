// Casts, deltas, checksums and overlaps, with every kernel that this processor has.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <set>

#include "shoal/memory/cast.h"
#include "shoal/memory/delta.h"
#include "shoal/memory/footprint.h"
#include "support.h"

namespace shoal::memory {
namespace {

using test::Random;

std::span<std::byte> bytes_of(std::string& text) { return std::as_writable_bytes(std::span(text)); }

std::uint16_t narrowed(float value, Float to, Vectors vectors) {
  const std::vector<float> from(8, value);
  std::vector<std::uint16_t> halves(8);
  convert(reinterpret_cast<std::byte*>(halves.data()), reinterpret_cast<const std::byte*>(from.data()), 8,
          {.to = to, .from = Float::kFloat32}, vectors);
  return halves[0];
}

TEST(Cast, RoundsTiesToEvenAndKeepsTheEndsOfTheRange) {
  for (const Vectors vectors : {Vectors::kBaseline, best_vectors()}) {
    EXPECT_EQ(narrowed(0x1.01p0F, Float::kBfloat16, vectors), 0x3f80);
    EXPECT_EQ(narrowed(0x1.03p0F, Float::kBfloat16, vectors), 0x3f82);
    EXPECT_EQ(narrowed(0x1.ffp127F, Float::kBfloat16, vectors), 0x7f80);
    EXPECT_EQ(narrowed(std::bit_cast<float>(0xffff'ffffU), Float::kBfloat16, vectors), 0x7fc0);
    EXPECT_EQ(narrowed(65519.0F, Float::kFloat16, vectors), 0x7bff);
    EXPECT_EQ(narrowed(-65520.0F, Float::kFloat16, vectors), 0xfc00);
    EXPECT_EQ(narrowed(0x1p-25F, Float::kFloat16, vectors), 0);
    EXPECT_EQ(narrowed(0x1.8p-24F, Float::kFloat16, vectors), 2);
  }
}

TEST(Cast, EveryKernelGivesTheSameNumbers) {
  constexpr std::size_t kCount = 200'003;
  constexpr std::array kFloats{Float::kFloat32, Float::kBfloat16, Float::kFloat16};
  std::string from = Random(0).bytes((kCount * 4) + 1);
  for (const Float source : kFloats) {
    for (const Float target : kFloats) {
      if (source == target) continue;
      std::array<std::vector<float>, 2> results;
      for (const bool is_best : {false, true}) {
        std::string to(kCount * size_of(target), '?');
        std::vector<float>& widened = results.at(is_best ? 1 : 0) = std::vector<float>(kCount);
        auto* wide = reinterpret_cast<std::byte*>(widened.data());
        convert(target == Float::kFloat32 ? wide : bytes_of(to).data(), &bytes_of(from)[1], kCount,
                {.to = target, .from = source}, is_best ? best_vectors() : Vectors::kBaseline);
        if (target != Float::kFloat32)
          convert(wide, bytes_of(to).data(), kCount, {.to = Float::kFloat32, .from = target});
      }
      EXPECT_TRUE(std::ranges::equal(results[0], results[1], [](float left, float right) {
        return std::bit_cast<int>(left) == std::bit_cast<int>(right) ||
               (std::isnan(left) && std::isnan(right));
      }));
    }
  }
}

TEST(Delta, TurnsTheOldArrayIntoTheNewOrSaysThatWholeIsSmaller) {
  std::size_t sparse = 0;
  test::for_seeds(120, [&sparse](Random& random) {
    const std::size_t item = std::size_t{1} << random.between(0, 4);
    const std::size_t count = random.one_in(6) ? 200'000 : random.between(1, 300);
    std::string target = random.bytes(item * count);
    std::string before = target;
    std::string now = target;
    const std::size_t changes = random.between(0, random.one_in(2) ? 2 : 300);
    for (std::size_t change = 0; change < changes; ++change) now[random.between(0, now.size() - 1)] ^= 1;
    std::string delta(now.size(), '?');
    const auto size = make_delta(bytes_of(delta), bytes_of(before), bytes_of(now), item,
                                 random.one_in(2) ? Vectors::kBaseline : best_vectors());
    EXPECT_TRUE(before == now);
    if (!size) return;
    ++sparse;
    EXPECT_LE(*size, (changes + (count / 65536)) * (2 + item));
    apply_delta(bytes_of(target), bytes_of(delta).first(*size), item);
    EXPECT_TRUE(target == now);
  });
  EXPECT_GT(sparse, 40U);
}

TEST(Delta, ThatDoesNotFitIsRefused) {
  std::string array(8, 'a');
  std::string far("\x04\0ab", 4);
  EXPECT_THROW(apply_delta(bytes_of(array), bytes_of(far), 2), Error);
  EXPECT_THROW(apply_delta(bytes_of(array), bytes_of(far).first(3), 2), Error);
}

Array random_view(Random& random, std::string& memory) {
  Array view{.data = &bytes_of(memory)[random.between(100, 150)],
             .item_size = random.between(1, 2),
             .shape = {},
             .strides = {}};
  for (std::size_t axes = random.between(0, 2); axes > 0; --axes) {
    view.shape.push_back(random.between(1, 4));
    view.strides.push_back(static_cast<std::ptrdiff_t>(random.between(0, 30)) - 15);
  }
  return view;
}

std::vector<std::byte*> bytes_in(const Array& view) {
  std::vector<std::byte*> bytes;
  bytes.reserve(view.item_size);
  for (std::size_t byte = 0; byte < view.item_size; ++byte) bytes.push_back(view.data + byte);
  for (std::size_t axis = 0; axis < view.shape.size(); ++axis) {
    for (std::byte* byte : std::exchange(bytes, {})) {
      for (std::ptrdiff_t index = 0; std::cmp_less(index, view.shape[axis]); ++index)
        bytes.push_back(byte + (index * view.strides[axis]));
    }
  }
  return bytes;
}

TEST(Footprint, ViewsOverlapExactlyIfTheyShareAByte) {
  test::for_seeds(2000, [](Random& random) {
    std::string memory(256, '\0');
    const std::array views{random_view(random, memory), random_view(random, memory),
                           random_view(random, memory)};
    std::set<std::byte*> seen;
    bool shared = false;
    for (const Array& view : views) {
      for (std::byte* byte : bytes_in(view)) shared = !seen.insert(byte).second || shared;
    }
    EXPECT_EQ(find_overlap(views).has_value(), shared);
  });
}

TEST(Footprint, AChecksumChangesWithTheViewsBytesAndNoOthers) {
  test::for_seeds(500, [](Random& random) {
    std::string memory = random.bytes(256);
    const Array line{.data = bytes_of(memory).data(), .shape = {random.between(60, 250)}, .strides = {1}};
    const Array view = random.one_in(3) ? line : random_view(random, memory);
    const std::uint64_t before = checksum(view);
    std::byte* changed = &bytes_of(memory)[random.between(60, 190)];
    *changed ^= std::byte{0x80};
    EXPECT_EQ(checksum(view) != before, std::ranges::count(bytes_in(view), changed) > 0);
  });
}

}  // namespace
}  // namespace shoal::memory
