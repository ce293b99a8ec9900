// The fuzz targets with seeded mutations, for builds that have no libFuzzer.
#include <array>
#include <cstring>

#include "../support.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

constexpr int kInputs = 1000;

void mutate(std::string& bytes, test::Random& random) {
  if (bytes.empty()) return;
  const std::size_t at = random.between(0, bytes.size() - 1);
  const std::size_t size = random.between(1, std::min<std::size_t>(64, bytes.size() - at));
  switch (random.between(0, 5)) {
    case 0:
      bytes.erase(at, size);
      break;
    case 1:
      bytes.insert(random.between(0, bytes.size()), bytes.substr(at, size));
      break;
    case 2:
      bytes.replace(at, size, random.bytes(size));
      break;
    case 3: {  // a number at the edge of some range
      const std::uint64_t word = (random.one_in(3) ? 0 : 1UL << random.between(0, 63)) - random.between(0, 1);
      const std::size_t start = at / 8 * 8;
      std::memcpy(&bytes[start], &word, std::min(sizeof word, bytes.size() - start));
      break;
    }
    default:  // a count that is small enough to be believed
      bytes[at] = static_cast<char>(random.between(0, 4));
  }
}

using Fuzz = testing::TestWithParam<std::size_t>;

TEST_P(Fuzz, AcceptsItsSeedsAndSurvivesTheirMutations) {
  const Target target = all_targets().at(GetParam());
  for (const std::string& seed : target.seeds) ASSERT_NO_THROW(target.run(seed));
  test::Random random(GetParam());
  for (int count = 0; count < kInputs; ++count) {
    std::string input = target.seeds[random.between(0, target.seeds.size() - 1)];
    for (std::size_t left = random.between(1, 4); left > 0; --left) mutate(input, random);
    test::error_of([&] { target.run(input); });
  }
}

INSTANTIATE_TEST_SUITE_P(Parsers, Fuzz, testing::Range<std::size_t>(0, all_targets().size()),
                         [](const auto& which) { return all_targets().at(which.param).name; });

}  // namespace
}  // namespace shoal::fuzz
