// What every Link must do. A transport instantiates the suite with a class that joins a driver to a worker:
//
//   Connection(const Process& driver, const Process& worker);
//   std::shared_ptr<wire::Link> down, up;  // the driver's end and the worker's
//   static constexpr bool kKeepsItsBacklog;  // or else something below it does
#pragma once

#include <deque>
#include <thread>

#include "shoal/wire/link.h"
#include "support.h"

namespace shoal::test {

// Stands for a process: it has its own mappings of the arena, and its own region there.
struct Process {
  Process(const memory::ArenaFile& shared, std::uint32_t number)
      : id(number),
        arena(std::make_shared<memory::ArenaFile>(shared.fd().duplicate())),
        allocator(std::make_shared<memory::Allocator>(arena, number)) {}

  std::uint32_t id;
  std::shared_ptr<memory::ArenaFile> arena;
  std::shared_ptr<memory::Allocator> allocator;
};

inline wire::Frame frame_of(std::uint64_t call, std::string body = "", std::vector<memory::Blob> blobs = {}) {
  return {.type = 3, .call = call, .parent = ~call, .body = std::move(body), .attachments = std::move(blobs)};
}

// The next frame at `to`. Meanwhile the sender moves its backlog, as its reactor would.
inline wire::Frame deliver(wire::Link& from, wire::Link& to) {
  wire::Frame frame;
  for (const Time deadline = patience(); !to.receive(frame); std::this_thread::yield()) {
    if (from.receive(frame)) throw Error("a frame came the other way");
    if (Clock::now() > deadline) throw Error("no frame came");
  }
  return frame;
}

inline memory::Blob pass(wire::Link& from, wire::Link& to, memory::Blob blob) {
  from.send(frame_of(0, "", {std::move(blob)}), wire::Urgency::kNow);
  return deliver(from, to).attachments.at(0);
}

// Links keep order, so after this `to` has heard all that `from` had to say.
inline void flush(wire::Link& from, wire::Link& to) {
  from.send(frame_of(0, "flush"), wire::Urgency::kNow);
  EXPECT_EQ(deliver(from, to).body, "flush");
}

// An object manager's thread lets go of a blob a moment after its reader has the bytes.
template <class PassNews>
void expect_all_freed(memory::Allocator& allocator, const PassNews& pass_news) {
  for (const Time deadline = patience(); allocator.usage().leased > 0 && Clock::now() < deadline;)
    pass_news();
  EXPECT_EQ(allocator.usage().leased, 0U);
}

template <class Connection>
struct LinkSuite : testing::Test {
  void TearDown() override {
    for (const Connection* connection : {&first, &second}) {
      connection->down->close();
      connection->up->close();
    }
  }

  std::shared_ptr<memory::ArenaFile> arena = memory::ArenaFile::create();
  Process driver{*arena, 0};
  Process worker{*arena, 1};
  Process other_worker{*arena, 2};
  Connection first{driver, worker};
  Connection second{driver, other_worker};
  wire::Link& down = *first.down;
  wire::Link& up = *first.up;
  std::string large = Random(0).bytes(kLarge);
};

TYPED_TEST_SUITE_P(LinkSuite);

TYPED_TEST_P(LinkSuite, CarriesFramesWholeAndInOrder) {
  for_seeds(20, [this](Random& random) {
    const bool downwards = random.one_in(2);
    wire::Link& from = downwards ? this->down : this->up;
    wire::Link& to = downwards ? this->up : this->down;
    std::vector<wire::Frame> sent(random.between(1, 40));
    for (wire::Frame& frame : sent) {
      frame = frame_of(random.between(0, 1000), random.bytes(random.one_in(3) ? 0 : random.between(1, 9000)));
      from.send(frame, random.one_in(2) ? wire::Urgency::kNow : wire::Urgency::kWhenAwaited);
    }
    for (const wire::Frame& frame : sent) {
      const wire::Frame got = deliver(from, to);
      ASSERT_TRUE(std::tie(got.type, got.call, got.parent, got.body) ==
                  std::tie(frame.type, frame.call, frame.parent, frame.body));
    }
    EXPECT_FALSE(to.receive(sent[0]));
  });
}

TYPED_TEST_P(LinkSuite, CarriesAFrameLargerThanItsBuffers) {
  const std::string body = Random(1).bytes((20 * limits::kRingBytes) + 1);
  this->down.send(frame_of(1, body), wire::Urgency::kWhenAwaited);
  this->down.send(frame_of(2), wire::Urgency::kWhenAwaited);
  EXPECT_EQ(this->down.has_unsent(), TypeParam::kKeepsItsBacklog);
  EXPECT_TRUE(deliver(this->down, this->up).body == body);
  EXPECT_EQ(deliver(this->down, this->up).call, 2U);
  EXPECT_FALSE(this->down.has_unsent());
}

TYPED_TEST_P(LinkSuite, NeverBlocksThoughBothEndsSendAndNeitherReads) {
  constexpr std::uint64_t kFrames = 2000;
  for (std::uint64_t call = 0; call < kFrames; ++call) {
    this->down.send(frame_of(call, std::string(1000, 'd')), wire::Urgency::kWhenAwaited);
    this->up.send(frame_of(call, std::string(1000, 'u')), wire::Urgency::kWhenAwaited);
  }
  std::uint64_t at_worker = 0;
  std::uint64_t at_driver = 0;
  wire::Frame frame;
  for (const Time deadline = patience(); at_worker + at_driver < 2 * kFrames;) {
    while (this->up.receive(frame)) ASSERT_EQ(frame.call, at_worker++);
    while (this->down.receive(frame)) ASSERT_EQ(frame.call, at_driver++);
    ASSERT_TRUE(Clock::now() < deadline);
  }
}

TYPED_TEST_P(LinkSuite, KeepsTheOrderOfEachRacingSender) {
  constexpr std::uint64_t kFrames = 2000;
  std::vector<std::uint64_t> next(3);
  std::deque<std::jthread> senders;
  for (std::size_t sender = 0; sender < next.size(); ++sender) {
    senders.emplace_back([this, sender] {
      for (std::uint64_t count = 0; count < kFrames; ++count) {
        this->down.send(frame_of(count, std::string(500, static_cast<char>(sender))), wire::Urgency::kNow);
      }
    });
  }
  for (std::size_t left = next.size() * kFrames; left > 0; --left) {
    const wire::Frame frame = deliver(this->down, this->up);
    ASSERT_EQ(frame.body, std::string(500, frame.body.at(0)));
    ASSERT_EQ(frame.call, next.at(static_cast<unsigned char>(frame.body[0]))++);
  }
}

TYPED_TEST_P(LinkSuite, KeepsAttachmentsIntactUntilTheyAreDroppedAndThenFreesThem) {
  memory::Allocator& allocator = *this->driver.allocator;
  const std::string odd(kLarge + 1, 'b');
  this->down.send(frame_of(1, "body", {blob_of(allocator, this->large), blob_of(allocator, odd)}),
                  wire::Urgency::kNow);
  wire::Frame frame = deliver(this->down, this->up);
  flush(this->up, this->down);
  blob_of(allocator, std::string(kLarge, 'x'));
  ASSERT_EQ(frame.attachments.size(), 2U);
  EXPECT_EQ(frame.body, "body");
  EXPECT_TRUE(text_of(frame.attachments[0]) == this->large);
  EXPECT_TRUE(text_of(frame.attachments[1]) == odd);
  frame = {};
  expect_all_freed(allocator, [this] { flush(this->up, this->down); });
}

TYPED_TEST_P(LinkSuite, RelaysAnAttachmentFromWorkerToWorker) {
  memory::Allocator& allocator = *this->worker.allocator;
  const auto pass_news_back = [this] {
    flush(*this->second.up, *this->second.down);
    flush(this->down, this->up);
  };
  memory::Blob relayed =
      pass(*this->second.down, *this->second.up, pass(this->up, this->down, blob_of(allocator, this->large)));
  pass_news_back();
  blob_of(allocator, std::string(kLarge, 'x'));
  EXPECT_TRUE(text_of(relayed) == this->large);
  relayed = {};
  expect_all_freed(allocator, pass_news_back);
}

TYPED_TEST_P(LinkSuite, AnAttachmentOutlivesItsSender) {
  const memory::Blob result = pass(this->up, this->down, blob_of(*this->worker.allocator, this->large));
  text_of(result);  // from another host, it must have been read once
  this->down.close();
  EXPECT_TRUE(text_of(result) == this->large);
}

TYPED_TEST_P(LinkSuite, AnAttachmentThatCameBackOutlivesThePeer) {
  memory::Allocator& allocator = *this->driver.allocator;
  const memory::Blob back =
      pass(this->up, this->down, pass(this->down, this->up, blob_of(allocator, this->large)));
  this->down.close();
  blob_of(allocator, std::string(kLarge, 'x'));
  EXPECT_TRUE(text_of(back) == this->large);
}

TYPED_TEST_P(LinkSuite, ClosingFreesWhatTheDeadPeerHeldAndTakesNoMore) {
  memory::Allocator& allocator = *this->driver.allocator;
  const memory::Blob held_by_the_dead = pass(this->down, this->up, blob_of(allocator, this->large));
  this->down.send(frame_of(1, "never read", {blob_of(allocator, this->large)}), wire::Urgency::kNow);
  this->down.close();
  this->down.send(frame_of(2, "too late", {blob_of(allocator, this->large)}), wire::Urgency::kNow);
  EXPECT_EQ(allocator.usage().leased, 0U);
}

REGISTER_TYPED_TEST_SUITE_P(LinkSuite, CarriesFramesWholeAndInOrder, CarriesAFrameLargerThanItsBuffers,
                            NeverBlocksThoughBothEndsSendAndNeitherReads, KeepsTheOrderOfEachRacingSender,
                            KeepsAttachmentsIntactUntilTheyAreDroppedAndThenFreesThem,
                            RelaysAnAttachmentFromWorkerToWorker, AnAttachmentOutlivesItsSender,
                            AnAttachmentThatCameBackOutlivesThePeer,
                            ClosingFreesWhatTheDeadPeerHeldAndTakesNoMore);

}  // namespace shoal::test
