// What each end of a weight push hears from the other, on another host.
#include <algorithm>
#include <thread>

#include "feed.h"
#include "shoal/transfer/receiver.h"
#include "shoal/transfer/sender.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

using namespace transfer;  // NOLINT(google-build-using-namespace)
using Side = layout::Reshard::Side;

constexpr std::size_t kRing = 4096;
constexpr std::size_t kItem = 4;
constexpr std::size_t kItems = 32;  // of a tensor, which is one segment
constexpr std::size_t kPlace = SegmentHeader::kBytes + (kItem * kItems);
constexpr RoundId kRound{.series = 7, .number = 1};

Time patience() { return Clock::now() + std::chrono::minutes(1); }

std::string status(Stage stage) {
  return raw(Message{.bytes = sizeof(Status)}, Status{.round = kRound, .stage = stage, .has_started = true});
}

std::string segment(std::size_t tensor, Message::Kind kind, const std::string& body) {
  const auto bytes = static_cast<std::uint32_t>(body.size());
  return raw(Message{.start = tensor * kPlace, .end = (tensor + 1) * kPlace, .bytes = bytes, .kind = kind}) +
         body;
}

std::shared_ptr<const layout::Reshard> plan_for(Side side, std::uint32_t tensors) {
  const layout::Box whole{.offset = {0}, .extent = {kItems}};
  const layout::Holding rank{
      .label = "rank",
      .kinds = {{.dtype = "int32", .item_size = kItem, .shape = {kItems}, .shards = {whole}}}};
  layout::Holdings holdings{.tables = {{}}, .sources = {rank}, .targets = {rank}};
  for (std::uint32_t tensor = 0; tensor < tensors; ++tensor)
    holdings.tables[0].push_back({.name = std::to_string(tensor)});
  return std::make_shared<layout::Reshard>(holdings, side, 0);
}

// An end whose peer has said that it is ready. Its odd tensors are strided, so they pass through the ring.
template <class End>
struct Push {
  template <class... Options>
  Push(Side side, std::uint32_t count, Options... options)
      : tensors(count), end(plan_for(side, count), options..., kRing) {
    auto [near, far] = brief_tcp_pair();
    socket = std::move(far);
    peer.connection = std::make_shared<Connection>("there", Duration::max());
    const Peer own{.label = "end", .memory = memory};
    end.meet(memory, {.senders = {side == Side::kSource ? own : peer},
                      .receivers = {side == Side::kSource ? peer : own},
                      .spans_hosts = true});
    end.rendezvous().io()->open(0, std::move(near));
    end.begin(kRound);
    std::vector<Shards> steady;
    for (std::uint32_t tensor = 0; tensor < count; ++tensor) {
      const std::size_t stride = kItem * (1 + (tensor % 2));
      tensors[tensor].resize(stride * kItems);
      steady.push_back({{.data = tensors[tensor].data(),
                         .item_size = kItem,
                         .shape = {kItems},
                         .strides = {static_cast<std::ptrdiff_t>(stride)}}});
    }
    end.bind_steady(std::move(steady));
    send_to(socket, status(Stage::kReady));
  }

  void hang_up() {
    ::shutdown(socket.get(), SHUT_WR);
    for (const Time deadline = patience(); peer.connection->is_open(); std::this_thread::yield())
      invariant(Clock::now() < deadline, "a peer that hangs up is seen to");
    invariant(peer.connection->status(kRound).stage <= Stage::kFailed, "a status has a known stage");
  }

  std::vector<std::vector<std::byte>> tensors;
  std::shared_ptr<EndMemory> memory = std::make_shared<EndMemory>();
  Peer peer{.label = "peer", .host = 1};
  sys::Fd socket;
  End end;
};

void receive(std::string_view input) {
  Push<Receiver> push(Side::kTarget, 4);
  invariant(push.end.wait_for_offers(patience()), "the sender is ready");
  push.end.accept(0, false, {});
  invariant(push.end.start(patience()), "the sender has started");
  in_pieces(input, [&push](std::string_view piece) { send_to(push.socket, piece); });
  push.hang_up();
  // No sanitizer watches shared memory.
  invariant(std::ranges::count(std::span(push.memory->rings() + kRing, kRing), std::byte{0}) == kRing,
            "nothing is written past the ring");
  invariant(push.end.move(kNoTensor, 1, patience()), "nothing is waited for from a sender that has ended");
  push.end.finish();
}

void send(std::string_view input) {
  Push<Sender> push(Side::kSource, 2 * kRing / kPlace, true);
  push.end.offer({});
  invariant(push.end.start(patience()), "the receiver is ready");
  in_pieces(input, [&push](std::string_view piece) {
    send_to(push.socket, piece);
    push.end.move(kNoTensor, 1, Clock::now() + std::chrono::microseconds(100));
  });
  push.hang_up();
  invariant(push.end.move(kNoTensor, 1, patience()) && push.end.finish(patience()),
            "nothing is waited for from a receiver that has ended");
}

}  // namespace

Target push_receiver() {
  using enum Message::Kind;
  const std::string whole(kItem * kItems, 'w');
  const std::string delta = raw(std::uint16_t{3}, std::uint32_t{9});
  return {"push_receiver",
          receive,
          {status(Stage::kReady) + segment(0, kSegment, whole) + segment(1, kSegment, whole) +
           segment(2, kDelta, delta) + segment(3, kDelta, delta) + status(Stage::kDone)}};
}

Target push_sender() {
  const auto position = [](std::uint64_t end) {
    return raw(Message{.end = end, .kind = Message::Kind::kPosition});
  };
  return {"push_sender",
          send,
          {position(8 * kPlace) + position(kRing) + raw(Message{.kind = Message::Kind::kResend}) +
           status(Stage::kReady) + status(Stage::kDone)}};
}

}  // namespace shoal::fuzz
