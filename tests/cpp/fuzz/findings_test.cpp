// Inputs that once crashed a parser.
#include <cstddef>

#include "../support.h"
#include "shoal/transfer/connection.h"
#include "shoal/wire/framed_link.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

// The error with which a target refuses one of its seeds, once these bytes are written into it.
std::string refusal_of(const Target& target, std::size_t seed, std::size_t at, const std::string& bytes) {
  std::string input = target.seeds.at(seed);
  return test::error_of([&] { target.run(input.replace(at, bytes.size(), bytes)); });
}

TEST(Findings, ALoanOutsideTheArenaIsRefused) {
  constexpr std::size_t kExtentAt = 32 + offsetof(wire::Loan, extent);  // after the frame's header
  for (const Target& link : {memory_link(), tcp_link()}) {
    for (const memory::Extent extent : {memory::Extent{1UL << 62U, 1}, {0, ~0UL}, {~0UL, 2}})
      EXPECT_TRUE(test::has(refusal_of(link, 1, kExtentAt, raw(extent)), "a damaged attachment"));
  }
}

TEST(Findings, AStatusWithAnUnknownStageOrFlagIsRefused) {
  using transfer::Status;
  for (const std::size_t field :
       {offsetof(Status, stage), offsetof(Status, borrows), offsetof(Status, has_started)})
    EXPECT_TRUE(test::has(refusal_of(push(), 0, sizeof(transfer::Message) + field, "x"), "a damaged status"));
}

}  // namespace
}  // namespace shoal::fuzz
