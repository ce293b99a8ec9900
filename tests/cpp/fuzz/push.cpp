// What a receiver of weights hears from a sender on another host.
#include <algorithm>

#include "feed.h"
#include "shoal/transfer/imports.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

using namespace transfer;  // NOLINT(google-build-using-namespace)

constexpr std::size_t kRing = 4096;
constexpr std::size_t kSegment = 128;
constexpr std::size_t kTensor = 3 * kSegment;
constexpr RoundId kRound{.series = 7, .number = 1};

layout::Holdings holdings() {
  const layout::Box whole{.offset = {0}, .extent = {kTensor}};
  const layout::Holding rank{.label = "rank",
                             .kinds = {{.dtype = "uint8", .shape = {kTensor}, .shards = {whole}}}};
  return {.tables = {{{.name = "w"}}}, .sources = {rank}, .targets = {rank}};
}

void receive(std::string_view input) {
  static const layout::Reshard plan(holdings(), layout::Reshard::Side::kTarget, 0);
  std::vector<std::byte> tensor(kTensor);
  auto ends = brief_tcp_pair();
  const auto own = std::make_shared<Port>();
  const auto connection = std::make_shared<Connection>(std::move(ends.first), "there", Duration::max());
  const Peer sender{.label = "sender", .connection = connection};
  Meeting meeting(own, {sender}, {{.label = "receiver", .port = own}}, kRound, true);
  const auto imports =
      std::make_shared<Imports>(meeting, 0, std::vector{layout::Segments(plan, 0, 0, kSegment)}, kRing);
  imports->prepare();
  imports->open({{{.data = tensor.data(), .item_size = 1, .shape = {kTensor}, .strides = {1}}}});
  meeting.hire_courier(meeting.senders(), imports);

  in_pieces(input, [&ends](std::string_view piece) { send_to(ends.second, piece); });
  ::shutdown(ends.second.get(), SHUT_WR);
  invariant(meeting.wait_until_ended(meeting.senders(), Clock::now() + std::chrono::minutes(1)),
            "a sender that hangs up has ended");
  meeting.part();

  const Status status = meeting.status_of(sender);
  invariant(status.stage <= Stage::kFailed, "a status has a known stage");
  // No sanitizer watches shared memory.
  invariant(std::ranges::count(std::span(imports->ring(1), kRing), std::byte{0}) == kRing,
            "nothing is written past the ring");
  if (status.stage != Stage::kDone || status.borrows || !status.has_started)
    throw Meeting::failure_of(sender, status);
}

std::string status(Stage stage) {
  return raw(Message{.bytes = sizeof(Status)}, Status{.round = kRound, .stage = stage, .has_started = true});
}

std::string segment(std::uint64_t start, Message::Kind kind) {
  const std::uint64_t end = start + Label::kBytes + kSegment;
  return raw(Message{.start = start, .end = end, .bytes = kSegment, .kind = kind}) +
         std::string(kSegment, 'w');
}

}  // namespace

Target push() {
  const std::string last_in_ring = segment(kRing - Label::kBytes - kSegment, Message::Kind::kDelta);
  return {
      "push",
      receive,
      {status(Stage::kReady) + segment(0, Message::Kind::kSegment) + last_in_ring + status(Stage::kDone)}};
}

}  // namespace shoal::fuzz
