#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "link_suite.h"
#include "shoal/wire/codec.h"
#include "shoal/wire/manifest.h"
#include "shoal/wire/shared_memory_link.h"

namespace shoal::test {

using wire::Bell;
using wire::Frame;
using wire::SharedMemoryLink;
using wire::Urgency;

// A bell as its owner has it, and the means to open it as a peer.
struct OwnBell {
  [[nodiscard]] Bell open() const { return {memory, sys::Event(bell.event().fd().duplicate())}; }

  sys::Fd memory = Bell::create_memory();
  Bell bell{memory, sys::Event()};
};

struct SharedMemory {
  static constexpr bool kKeepsItsBacklog = true;

  SharedMemory(const Process& driver, const Process& worker)
      : down(std::make_shared<SharedMemoryLink>(memory, SharedMemoryLink::End::kDriver, worker.id,
                                                at_worker.open(), driver.arena)),
        up(std::make_shared<SharedMemoryLink>(memory, SharedMemoryLink::End::kWorker, worker.id,
                                              at_driver.open(), worker.arena)) {}

  sys::Fd memory = SharedMemoryLink::create_memory();
  OwnBell at_driver;
  OwnBell at_worker;
  std::shared_ptr<wire::Link> down;
  std::shared_ptr<wire::Link> up;
};

INSTANTIATE_TYPED_TEST_SUITE_P(Links, LinkSuite, SharedMemory);

namespace {

using SharedMemoryLinkTest = LinkSuite<SharedMemory>;

TEST_F(SharedMemoryLinkTest, LendsAttachmentsWithoutCopying) {
  const memory::Blob sent = blob_of(*driver.allocator, large);
  EXPECT_EQ(pass(down, up, sent).lease()->extent().offset, sent.lease()->extent().offset);
}

TEST_F(SharedMemoryLinkTest, LendsManyBlobsAsOneAndKeepsOnlyThoseInUse) {
  std::vector<wire::Blobs> lists{{memory::Blob("small"), memory::Blob()}};
  for (char letter = 'a'; letter <= 'z'; ++letter)
    lists[0].push_back(blob_of(*driver.allocator, std::string(kLarge, letter)));
  wire::make_manifests(*driver.allocator, lists);
  ASSERT_EQ(lists[0].size(), 1U);
  lists = {{pass(down, up, lists[0][0])}};

  wire::Blobs manifests = wire::open_manifests(lists);
  ASSERT_EQ(lists[0].size(), 28U);
  EXPECT_EQ(text_of(lists[0][0]), "small");
  EXPECT_TRUE(lists[0][1].empty());
  memory::Blob kept = lists[0][3];
  lists.clear();
  manifests.clear();
  flush(up, down);
  EXPECT_EQ(driver.allocator->usage().leased, kLarge);
  EXPECT_TRUE(text_of(kept) == std::string(kLarge, 'b'));
  kept = {};
  flush(up, down);
  EXPECT_EQ(driver.allocator->usage().leased, 0U);
}

TEST_F(SharedMemoryLinkTest, GivesADeadWorkersMemoryBack) {
  const memory::Blob never_sent = blob_of(*worker.allocator, large);
  memory::Blob result = pass(up, down, blob_of(*worker.allocator, large));
  const memory::Extent extent = result.lease()->extent();
  down.close();
  EXPECT_TRUE(was_discarded(*arena, never_sent.lease()->extent()));
  result = {};
  EXPECT_TRUE(was_discarded(*arena, extent));
}

TEST_F(SharedMemoryLinkTest, AFrameCutShortByDeathNeverArrives) {
  up.send(frame_of(1), Urgency::kNow);
  up.send(frame_of(2, std::string(2 * limits::kRingBytes, 'a')), Urgency::kNow);
  Frame frame;
  ASSERT_TRUE(down.receive(frame));
  EXPECT_EQ(frame.call, 1U);
  EXPECT_FALSE(down.receive(frame));
}

TEST_F(SharedMemoryLinkTest, AFullRingWakesTheReaderAndRoomWakesTheWriter) {
  down.send(frame_of(1), Urgency::kWhenAwaited);
  EXPECT_FALSE(is_raised(first.at_worker.bell.event()));
  down.send(frame_of(2, std::string(2 * limits::kRingBytes, 'a')), Urgency::kWhenAwaited);
  EXPECT_TRUE(is_raised(first.at_worker.bell.event()));
  EXPECT_FALSE(is_raised(first.at_driver.bell.event()));
  Frame frame;
  ASSERT_TRUE(up.receive(frame));
  EXPECT_TRUE(is_raised(first.at_driver.bell.event()));
}

TEST_F(SharedMemoryLinkTest, RefusesAnotherVersion) {
  const sys::Mapping mapping(first.memory, 0, sizeof(wire::ByteRing));
  std::string header(64, '\0');
  header[0] = static_cast<char>(wire::kVersion + 1);
  mapping.as<wire::ByteRing>().write(header);
  Frame frame;
  EXPECT_TRUE(has(error_of([&] { up.receive(frame); }), "version " + std::to_string(wire::kVersion + 1)));
}

TEST_F(SharedMemoryLinkTest, RefusesAnotherIncarnation) {
  const auto stranger = std::make_shared<SharedMemoryLink>(first.memory, SharedMemoryLink::End::kWorker,
                                                           worker.id + 1, first.at_driver.open(), arena);
  stranger->send(frame_of(1), Urgency::kNow);
  Frame frame;
  EXPECT_THROW(down.receive(frame), Error);
}

// With one mapping for both threads, since TSan tells memory apart by address.
void pipe_between_two_threads(std::size_t longest_write) {
  const sys::Mapping mapping(sys::memory_file("ring", sizeof(wire::ByteRing)), 0, sizeof(wire::ByteRing));
  auto& ring = mapping.as<wire::ByteRing>();
  const std::string sent = Random(0).bytes(20 * limits::kRingBytes);
  const std::jthread writer([&] {
    Random random(1);
    for (std::string_view left = sent; !left.empty(); std::this_thread::yield()) {
      left.remove_prefix(ring.write(left.substr(0, random.between(1, longest_write))));
    }
  });
  std::string received;
  while (received.size() < sent.size()) {
    if (!ring.read_into(received)) std::this_thread::yield();
  }
  EXPECT_TRUE(received == sent);
}

TEST(ByteRing, IsAPipeBetweenTwoThreads) {
  pipe_between_two_threads(limits::kRingBytes / 2);
  pipe_between_two_threads(4 * limits::kKiB);
}

TEST(ByteRing, StaysOnItsFirstPageWhileItsReaderKeepsUp) {
  const sys::Mapping mapping(sys::memory_file("ring", sizeof(wire::ByteRing)), 0, sizeof(wire::ByteRing));
  auto& ring = mapping.as<wire::ByteRing>();
  Random random(0);
  for (int message = 0; message < 1000; ++message) {
    const std::string sent = random.bytes(random.between(1, 300));
    std::string received;
    ring.write(sent);
    ring.read_into(received);
    ASSERT_EQ(received, sent);
  }
  EXPECT_TRUE(std::all_of(mapping.data() + (4 * limits::kKiB), mapping.data() + sizeof ring,
                          [](std::byte byte) { return byte == std::byte{}; }));
}

struct BellTest : testing::Test, OwnBell {
  Bell peer = open();
};

TEST_F(BellTest, WithNoWaiterOnlyUrgentRingsRaiseTheEvent) {
  for (int round = 0; round < 2; ++round) {
    const std::uint64_t before = bell.count();
    peer.ring(Urgency::kWhenAwaited);
    EXPECT_NE(bell.count(), before);
    EXPECT_FALSE(is_raised(bell.event()));
    peer.ring(Urgency::kNow);
    EXPECT_TRUE(is_raised(bell.event()));
    bell.clear_event();
  }
}

TEST_F(BellTest, WhileEagerEveryRingIsUrgent) {
  bell.set_eager(true);
  peer.ring(Urgency::kWhenAwaited);
  EXPECT_TRUE(is_raised(bell.event()));
}

TEST_F(BellTest, AWaiterWaitsForItsFramesOrAnUrgentOne) {
  bell.begin_waiting();
  const std::uint64_t seen = bell.count();
  peer.ring(Urgency::kWhenAwaited);
  EXPECT_FALSE(bell.wait(seen, 2, Clock::now()));
  peer.ring(Urgency::kWhenAwaited);
  EXPECT_TRUE(bell.wait(seen, 2, patience()));
  peer.ring(Urgency::kNow);
  EXPECT_TRUE(bell.wait(seen, 1000, patience()));
  EXPECT_FALSE(is_raised(bell.event())) << "the waiter takes urgent frames itself";
}

TEST(Bell, LosesNoWakeUpBetweenTwoThreads) {
  const auto play = [](Bell& own, const Bell& other, std::uint64_t seed) {
    Random random(seed);
    own.begin_waiting();
    for (std::uint64_t heard = 0; heard < 2000; ++heard) {
      // Work of uneven length, so that rings land before, during and after the peer's spinning.
      const Time due =
          Clock::now() + (Duration(limits::kSpin) * static_cast<int>(random.between(0, 20)) / 10);
      while (Clock::now() < due) {
      }
      other.ring(Urgency::kWhenAwaited);
      while (own.count() == heard) ASSERT_TRUE(own.wait(heard, 1, patience()));
    }
  };
  OwnBell left;
  OwnBell right;
  const std::jthread other_side([&] { play(right.bell, left.open(), 1); });
  play(left.bell, right.open(), 2);
}

// Hears `rings` rings, and counts how often it went to sleep for them.
struct Sleeper {
  Sleeper(const Bell& sender, std::uint32_t worker, std::uint64_t rings)
      : own(memory, {}, sender, worker), peer(memory, {}, sender, worker), thread([this, rings] {
          own.begin_waiting();
          for (; heard < rings; ++heard) ASSERT_TRUE(own.wait(heard, 1, patience()));
          rusage usage{};
          ::getrusage(RUSAGE_THREAD, &usage);
          sleeps = usage.ru_nvcsw;
        }) {}

  sys::Fd memory = Bell::create_memory();
  Bell own;
  Bell peer;
  std::atomic<std::uint64_t> heard = 0;
  long sleeps = 0;
  std::jthread thread;
};

TEST(Bell, ABatchWakesItsWorkersAndNoneOfTheirNeighbours) {
  constexpr std::uint64_t kRounds = 300;
  const Bell sender;
  Sleeper neighbour(sender, 2, 1);
  // Two on that futex, one on the next, and one on the first's very bit.
  std::array<Sleeper, 4> called{{{sender, 1, kRounds},
                                 {sender, 3, kRounds},
                                 {sender, 18, kRounds},
                                 {sender, 1 + (1U << 20U), kRounds}}};
  Random random(0);
  for (std::uint64_t round = 1; round <= kRounds; ++round) {
    std::this_thread::sleep_for(limits::kSpin * random.between(0, 4));
    wire::WakeBatch batch;
    for (const Sleeper& one : called) {
      one.peer.ring(Urgency::kNever);
      one.peer.wake_with(batch);
    }
    batch.flush();
    const Time end = patience();
    for (const Sleeper& one : called) {
      for (; one.heard < round; std::this_thread::yield()) ASSERT_LT(Clock::now(), end);
    }
  }
  EXPECT_EQ(neighbour.heard, 0U);
  neighbour.peer.ring(Urgency::kWhenAwaited);
  neighbour.thread.join();
  EXPECT_LT(neighbour.sleeps, kRounds / 10);
}

struct Part {
  std::string name;
  std::int32_t number = 0;
  static auto fields(auto& self) { return std::tie(self.name, self.number); }
};

struct Everything {
  std::uint64_t call = 0;
  std::uint64_t parent = 0;
  bool flag = false;
  Urgency urgency = Urgency::kWhenAwaited;
  std::vector<Part> parts{};
  std::shared_ptr<const Part> shared{};
  std::vector<memory::Blob> blobs{};
  static auto fields(auto& self) {
    return std::tie(self.flag, self.urgency, self.parts, self.shared, self.blobs);
  }
};

struct Bare {
  std::uint64_t call = 0;
};

using Message = std::variant<Bare, Everything>;

struct Codec : testing::Test {
  memory::Blob large = std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0)->allocate(kLarge);
  Frame frame = wire::encode(Message(Everything{.call = 5,
                                                .parent = 6,
                                                .flag = true,
                                                .urgency = Urgency::kNow,
                                                .parts = {{"", -1}, {std::string("a\0b", 3), 2}},
                                                .shared = std::make_shared<Part>(Part{"shared", 3}),
                                                .blobs = {memory::Blob(), large, memory::Blob("small")}}));
};

TEST_F(Codec, KeepsEveryKindOfField) {
  EXPECT_EQ(frame.attachments.size(), 1U);
  const auto got = std::get<Everything>(wire::decode<Message>(frame));
  EXPECT_EQ(got.call, 5U);
  EXPECT_EQ(got.parent, 6U);
  EXPECT_TRUE(got.flag);
  EXPECT_EQ(got.urgency, Urgency::kNow);
  EXPECT_EQ(got.parts.at(0).number, -1);
  EXPECT_EQ(got.parts.at(1).name, std::string("a\0b", 3));
  EXPECT_EQ(got.shared->name, "shared");
  EXPECT_TRUE(got.blobs.at(0).empty());
  EXPECT_EQ(got.blobs.at(1).lease(), large.lease());
  EXPECT_EQ(text_of(got.blobs.at(2)), "small");
}

TEST_F(Codec, AMessageWithoutFieldsHasNoBody) {
  frame = wire::encode(Message(Bare{9}));
  EXPECT_EQ(frame.body, "");
  EXPECT_EQ(std::get<Bare>(wire::decode<Message>(frame)).call, 9U);
}

TEST_F(Codec, RefusesEveryTruncation) {
  for (std::size_t size = 0; size < frame.body.size(); ++size) {
    Frame cut = frame;
    cut.body.resize(size);
    EXPECT_THROW(wire::decode<Message>(cut), Error) << size;
  }
}

TEST_F(Codec, RefusesAnUnknownType) {
  frame.type = std::variant_size_v<Message>;
  EXPECT_TRUE(has(error_of([this] { wire::decode<Message>(frame); }), "unknown type"));
}

TEST_F(Codec, RefusesAMissingAttachment) {
  frame.attachments.clear();
  EXPECT_TRUE(has(error_of([this] { wire::decode<Message>(frame); }), "attachment"));
}

TEST_F(Codec, RefusesACountBeforeAllocatingForIt) {
  frame.body = std::string("\x10\0\0\0", 4);
  std::vector<Part> parts;
  EXPECT_THROW(wire::Reader(frame).get(parts), Error);
  EXPECT_EQ(parts.capacity(), 0U);
}

}  // namespace
}  // namespace shoal::test
