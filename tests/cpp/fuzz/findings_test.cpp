// Inputs that once crashed a parser, or that are past a limit.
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

TEST(Findings, AReferenceOutsideTheArenaIsRefused) {
  constexpr std::size_t kExtentAt = 32 + offsetof(wire::BlobRef, extent);  // after the frame's header
  for (const Target& link : {memory_link(), tree_link()}) {
    for (const memory::Extent extent : {memory::Extent{1UL << 62U, 1}, {0, ~0UL}, {~0UL, 2}})
      EXPECT_TRUE(test::has(refusal_of(link, 1, kExtentAt, raw(extent)), "a damaged attachment"));
  }
}

TEST(Findings, AFramePastTheLimitIsRefusedAtItsHeader) {
  constexpr std::size_t kBodyBytesAt = 8;
  const auto too_many = static_cast<std::uint32_t>(limits::kFrameBytes);
  for (const Target& link : {memory_link(), tree_link()})
    EXPECT_TRUE(test::has(refusal_of(link, 0, kBodyBytesAt, raw(too_many)), "a damaged header"));
}

TEST(Findings, AStatusWithAnUnknownStageOrFlagIsRefused) {
  using transfer::Status;
  for (const std::size_t field :
       {offsetof(Status, stage), offsetof(Status, hears_upstream), offsetof(Status, has_started)})
    EXPECT_TRUE(test::has(refusal_of(push_receiver(), 0, sizeof(transfer::Message) + field, "x"),
                          "a damaged status"));
}

}  // namespace
}  // namespace shoal::fuzz
