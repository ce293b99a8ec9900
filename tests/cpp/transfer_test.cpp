// Plans, and pushes between threads that have no agent or driver.

#include <fcntl.h>

#include <algorithm>
#include <deque>
#include <thread>

#include "loopback.h"
#include "shoal/base/text.h"
#include "shoal/transfer/proof.h"
#include "shoal/transfer/receiver.h"
#include "shoal/transfer/sender.h"
#include "support.h"

namespace shoal::transfer {
namespace {

using layout::Box;
using layout::Holdings;
using layout::Reshard;
using Side = Reshard::Side;
using Value = std::uint32_t;

// Every rank lists the same tensors, which are matrices of one shape, and has one box of each.
Holdings holdings_of(std::size_t tensors, const layout::Sizes& shape, const std::vector<Box>& sources,
                     const std::vector<Box>& targets) {
  Holdings holdings{.tables = {{}}, .source_name = "source"};
  for (std::size_t tensor = 0; tensor < tensors; ++tensor)
    holdings.tables[0].push_back({.name = concat("w", tensor)});
  const auto holding = [&shape](const Box& box) {
    return layout::Holding{.label = "rank",
                           .kinds = {{.dtype = "int32", .item_size = 4, .shape = shape, .shards = {box}}}};
  };
  std::ranges::transform(sources, std::back_inserter(holdings.sources), holding);
  std::ranges::transform(targets, std::back_inserter(holdings.targets), holding);
  return holdings;
}

std::vector<Box> strips(const layout::Sizes& shape, std::size_t axis, std::size_t count,
                        std::size_t replicas = 1) {
  std::vector<Box> boxes(count * replicas, {.offset = {0, 0}, .extent = shape});
  for (std::size_t index = 0; index < boxes.size(); ++index) {
    boxes[index].offset[axis] = shape[axis] * (index % count) / count;
    boxes[index].extent[axis] = (shape[axis] * ((index % count) + 1) / count) - boxes[index].offset[axis];
  }
  return boxes;
}

TEST(Reshard, BothEndsWalkTheSameSegmentsAndEachElementHasOneSource) {
  test::for_seeds(60, [](test::Random& random) {
    const layout::Sizes shape{random.between(1, 20), random.between(1, 20)};
    const Holdings holdings =
        holdings_of(3, shape, strips(shape, random.between(0, 1), random.between(1, 4), random.between(1, 3)),
                    strips(shape, random.between(0, 1), 2));
    const std::size_t most = random.between(4, 200);
    const Reshard target(holdings, Side::kTarget, 1);
    const layout::Sizes& extent = holdings.targets[1].kinds[0].shards[0].extent;
    std::vector<int> writes(3 * layout::volume_of(extent));
    for (std::uint32_t index = 0; index < holdings.sources.size(); ++index) {
      const Reshard source(holdings, Side::kSource, index);
      layout::Segments sent(source, index, 1, most);
      for (layout::Segments read(target, index, 1, most); read.current() != nullptr;
           read.advance(), sent.advance()) {
        const layout::Segment& segment = *read.current();
        ASSERT_NE(sent.current(), nullptr);
        EXPECT_EQ(std::tie(segment.tensor, segment.from, segment.extent),
                  std::tie(sent.current()->tensor, sent.current()->from, sent.current()->extent));
        EXPECT_LE(segment.bytes(), most);
        for (std::size_t at = 0; at < layout::volume_of(segment.extent); ++at) {
          const std::size_t row = (segment.tensor * extent[0]) + segment.to[0] + (at / segment.extent[1]);
          ++writes.at((row * extent[1]) + segment.to[1] + (at % segment.extent[1]));
        }
      }
      EXPECT_EQ(sent.current(), nullptr);
    }
    EXPECT_EQ(writes, std::vector(writes.size(), 1));
  });
}

TEST(EndMemory, OpensOnlyAnEndsOwnFile) {
  const EndMemory end;
  EXPECT_EQ(EndMemory(end.address()).rung(), 0U);
  const test::TempFolder folder;
  folder.write("zeros", std::string(8, '\0'));
  const sys::Fd on_disk(::open((folder / "zeros").c_str(), O_RDWR | O_CLOEXEC));
  const sys::Fd in_memory = sys::memory_file("shoal-weights-of-another", 8);
  for (const int fd : {on_disk.get(), in_memory.get()}) {
    const Address wrong{.pid = ::getpid(), .fd = fd, .token = 0};
    EXPECT_TRUE(
        test::has(test::error_of<Error>([&] { EndMemory{wrong}.ring(); }), "not Shoal's shared memory"));
  }
}

TEST(Reshard, NamesAGapAndRefusesDamagedHoldings) {
  const layout::Sizes shape{4, 6};
  std::vector<Box> sources = strips(shape, 1, 3);
  sources[1].extent[0] = 3;
  Holdings holdings = holdings_of(1, shape, sources, strips(shape, 0, 1));
  EXPECT_EQ(Reshard(holdings, Side::kSource, 0).faults(),
            std::vector<std::string>{"'w0' has a gap: rank needs [3:4, 2:4], which is not in source"});
  holdings.sources[0].kinds[0].shards[0].offset[1] = 5;
  EXPECT_THROW(Reshard(holdings, Side::kTarget, 0), BadInput);
  holdings.sources[0].kinds.clear();
  EXPECT_THROW(Reshard(holdings, Side::kTarget, 0), BadInput);
}

// Each rank's host, sources first.
using Hosts = std::array<std::uint32_t, 6>;

// Two sources by rows, and two replicas of each of two targets by columns; or for a chain, four replicas of
// one. End memories are shared and not opened, since TSan tells memory apart by address.
struct PushTest : testing::TestWithParam<Hosts> {
  static constexpr std::uint32_t kTensors = 3;
  static constexpr std::size_t kRingBytes = 64 * limits::kKiB;

  template <class End>
  struct Rank {
    Box box;
    std::shared_ptr<const Reshard> plan;
    std::shared_ptr<const EndMemory> memory = std::make_shared<EndMemory>();
    std::vector<Value> values = std::vector<Value>(kTensors * box.volume());
    std::unique_ptr<End> end{};
  };

  explicit PushTest(bool deltas = true, bool chained = false) : is_chain(chained) {
    const std::vector<Box> columns = strips(shape, 1, chained ? 1 : 2);
    const Holdings holdings = holdings_of(kTensors, shape, strips(shape, 0, 2), columns);
    for (std::uint32_t rank = 0; rank < 2; ++rank) {
      sources.push_back({.box = strips(shape, 0, 2)[rank],
                         .plan = std::make_shared<Reshard>(holdings, Side::kSource, rank)});
      sources.back().end = std::make_unique<Sender>(sources.back().plan, deltas, kRingBytes);
      senders.push_back({.label = concat("source ", rank), .memory = sources.back().memory});
    }
    for (std::uint32_t rank = 0; rank < 4; ++rank) {
      const std::uint32_t layout = chained ? 0 : rank % 2;
      targets.push_back(
          {.box = columns[layout], .plan = std::make_shared<Reshard>(holdings, Side::kTarget, layout)});
      targets.back().end = std::make_unique<Receiver>(targets.back().plan, kRingBytes);
      receivers.push_back(
          {.label = concat("target ", rank), .memory = targets.back().memory, .target = layout});
    }
    for (std::size_t rank = 0; rank < 6; ++rank) meet(rank);
  }

  [[nodiscard]] std::vector<Value> values_of(const Box& box) const {
    std::vector<Value> values(kTensors * box.volume());
    Value* next = values.data();
    for (std::size_t tensor = 0; tensor < kTensors; ++tensor) {
      for (std::size_t row = 0; row < box.extent[0]; ++row) {
        const std::size_t first = (((tensor * shape[0]) + box.offset[0] + row) * shape[1]) + box.offset[1];
        for (std::size_t index = first, end = first + box.extent[1]; index < end; ++index)
          *next++ = static_cast<Value>(index + (index % 50 == 0 ? round : 0));
      }
    }
    return values;
  }

  static std::uint32_t host_of(std::size_t rank) { return GetParam().at(rank); }
  static std::shared_ptr<Connection> connection() {
    return std::make_shared<Connection>("there", std::chrono::minutes(2));
  }

  CopyEngine& end_of(std::size_t rank) {
    return rank < 2 ? static_cast<CopyEngine&>(*sources[rank].end) : *targets[rank - 2].end;
  }

  // The first receiver on the next host of the chain, in which hosts follow in the order of their ranks.
  [[nodiscard]] std::optional<std::size_t> downstream_of(std::size_t rank) const {
    for (std::size_t next = rank + 1; is_chain && next < 6; ++next) {
      if (host_of(next) != host_of(rank)) return next;
    }
    return std::nullopt;
  }

  static bool is_first_on_host(std::size_t rank) { return rank >= 2 && host_of(rank - 1) != host_of(rank); }

  [[nodiscard]] std::vector<Peer> as_seen_by(std::size_t rank, const std::vector<Peer>& side,
                                             std::size_t first) const {
    std::vector<Peer> seen;
    for (std::size_t other = first; other < first + side.size(); ++other) {
      Peer peer = side[other - first];
      peer.host = host_of(other);
      if (peer.host != host_of(rank)) {
        if ((rank < 2) == (other < 2)) continue;
        peer.memory = nullptr;
        peer.connection = connection();
        peer.is_forwarded = is_chain && host_of(std::max(rank, other)) != host_of(2);
        peer.is_passed_on = downstream_of(std::max(rank, other)).has_value();
      }
      seen.push_back(peer);
    }
    return seen;
  }

  void meet(std::size_t rank) {
    const bool is_link = is_chain && is_first_on_host(rank);
    end_of(rank).meet(rank < 2 ? sources[rank].memory : targets[rank - 2].memory,
                      {.senders = as_seen_by(rank, senders, 0),
                       .receivers = as_seen_by(rank, receivers, 2),
                       .upstream = is_link && rank > 2 ? connection() : nullptr,
                       .downstream = is_link && downstream_of(rank) ? connection() : nullptr,
                       .spans_hosts = GetParam() != Hosts{},
                       .longest_chain = is_chain ? 4U : 1U});
  }

  // Where there is a connection with no socket. Returns how many it has opened.
  std::size_t dial() {
    std::size_t opened = 0;
    const auto join = [&](std::size_t one, std::size_t its_peer, std::size_t other, std::size_t others_peer) {
      const auto& connection = end_of(one).rendezvous().connections()[its_peer];
      if (!connection || connection->is_open()) return;
      auto [near, far] = test::tcp_pair();
      end_of(one).rendezvous().io()->open(its_peer, std::move(near));
      end_of(other).rendezvous().io()->open(others_peer, std::move(far));
      ++opened;
    };
    for (std::size_t target = 2; target < 6; ++target) {
      for (std::size_t source = 0; source < 2; ++source) join(target, source, source, target - 2);
      if (const auto next = downstream_of(target); next && is_first_on_host(target) && can_forward)
        join(*next, 2, target, 3);
    }
    return opened;
  }

  template <class End>
  void begin(Rank<End>& rank) {
    rank.end->begin({.series = 7, .number = round});
    std::vector<Shards> tensors;
    for (std::uint32_t tensor = 0; tensor < kTensors; ++tensor) {
      const memory::Array array{.item_size = sizeof(Value), .shape = rank.box.extent, .strides = {0, 0}};
      tensors.push_back(
          {array.packed_at(reinterpret_cast<std::byte*>(&rank.values[tensor * rank.box.volume()]))});
    }
    rank.end->bind_steady(std::move(tensors));
  }

  // Returns each rank's error, sources first. `quitter` gives up after the first tensor, and `refuser` at
  // once.
  std::vector<std::string> push(std::size_t quitter = 99, std::size_t refuser = 99) {
    ++round;
    dialled = dial();
    std::vector<std::string> errors(6);
    const auto move = [quitter](CopyEngine& engine, std::size_t rank) {
      engine.move(1, 1, test::patience());
      if (rank == quitter) throw Error("it quit");
      engine.move(kNoTensor, 3, test::patience());
    };
    const auto run = [&errors, refuser](CopyEngine& engine, std::size_t rank, const auto& steps) {
      try {
        if (rank == refuser) throw Error("it refused");
        steps();
      } catch (const Error& error) {
        engine.rendezvous().give_up(errors[rank] = error.what());
      }
    };
    std::deque<std::jthread> threads;
    for (std::size_t rank = 0; rank < 2; ++rank) {
      sources[rank].values = values_of(sources[rank].box);
      begin(sources[rank]);
      threads.emplace_back([&, rank, &end = *sources[rank].end] {
        run(end, rank, [&] {
          end.offer({.version = round - 1, .named = named.at(rank)});
          end.start(test::patience());
          move(end, rank);
          end.finish(test::patience());
        });
      });
    }
    for (std::size_t rank = 2; rank < 6; ++rank) {
      begin(targets[rank - 2]);
      threads.emplace_back([&, rank, &end = *targets[rank - 2].end] {
        run(end, rank, [&] {
          end.wait_for_offers(test::patience());
          end.accept(0, true, {});
          end.start(test::patience());
          move(end, rank);
          end.finish();
        });
      });
    }
    threads.clear();
    return errors;
  }

  bool is_current(std::size_t target) { return targets[target].values == values_of(targets[target].box); }

  layout::Sizes shape{1001, 701};
  std::uint64_t round = 0;
  std::vector<Rank<Sender>> sources;
  std::vector<Rank<Receiver>> targets;
  std::vector<Peer> senders;
  std::vector<Peer> receivers;
  bool is_chain;
  bool can_forward = true;
  std::array<std::uint64_t, 2> named{};  // by source
  std::size_t dialled = 0;
  std::vector<std::string> no_errors{6};
};

struct DensePushTest : PushTest {
  DensePushTest() : PushTest(false) {}
};

// One host; replicas that share a stream; receivers that are alone; and some of each, beside a source.
auto placements() {
  return testing::Values(Hosts{}, Hosts{0, 0, 1, 1, 1, 1}, Hosts{0, 1, 2, 2, 3, 3}, Hosts{0, 1, 1, 0, 1, 2});
}

INSTANTIATE_TEST_SUITE_P(On, PushTest, placements());
INSTANTIATE_TEST_SUITE_P(On, DensePushTest, placements());

TEST_P(DensePushTest, AStreamOutlastsAnyOneOfItsReceivers) {
  for (std::size_t quitter = 0; quitter < 4; ++quitter) {
    const std::vector<std::string> errors = push(quitter + 2);
    EXPECT_EQ(errors[1], concat("target ", quitter, " failed during the push: it quit"));
    for (std::size_t target = 0; target < 4; ++target) {
      if (target == quitter) continue;
      EXPECT_EQ(errors[target + 2], "");
      EXPECT_TRUE(is_current(target));
    }
  }
}

TEST_P(DensePushTest, NothingIsWrittenIfAnyRankRefuses) {
  for (std::size_t refuser = 0; refuser < 6; ++refuser) {
    for (const std::string& error : push(99, refuser)) EXPECT_TRUE(test::has(error, "it refused"));
    for (const auto& target : targets) EXPECT_EQ(target.values, std::vector<Value>(target.values.size()));
  }
}

struct RemotePushTest : DensePushTest {};
INSTANTIATE_TEST_SUITE_P(On, RemotePushTest,
                         testing::Values(Hosts{0, 0, 1, 1, 1, 1}, Hosts{0, 1, 2, 2, 3, 3}));

TEST_P(RemotePushTest, ASegmentOfAnotherSizeThanPlannedIsRefused) {
  sources[0].end = std::make_unique<Sender>(sources[0].plan, false, kRingBytes / 2);
  meet(0);
  const std::vector<std::string> errors = push();
  for (const std::string& error : errors) EXPECT_NE(error, "");
  EXPECT_TRUE(test::has(errors[0], "source 0 sent a segment that is not as it was planned"));
}

TEST_P(RemotePushTest, ConnectionsOutlastPushesThatSucceedFailOrAreRefused) {
  push();
  EXPECT_EQ(dialled, 8U);
  for (std::size_t rank = 0; rank < 6; ++rank) {
    push(rank);
    push(99, rank);
    ASSERT_EQ(push(), no_errors);
    for (std::size_t target = 0; target < 4; ++target) EXPECT_TRUE(is_current(target));
  }
  EXPECT_EQ(dial(), 0U);
}

TEST_P(RemotePushTest, ANamedVersionMustRiseAndBeTheSameOnEverySender) {
  push();
  named = {1, 1};
  for (const std::string& error : push()) EXPECT_TRUE(test::has(error, "version 1 cannot follow version 1"));
  named = {9, 0};
  for (const std::string& error : push()) EXPECT_TRUE(test::has(error, "version 9, and source 1 no version"));
  named = {9, 9};
  EXPECT_EQ(push(), no_errors);
  EXPECT_EQ(targets[3].end->rendezvous().named_version(), 9U);
}

// Spots and checksums agree after a push, and neither does once a target's tensor has changed.
TEST_P(RemotePushTest, ProofTellsAWrongTensor) {
  push();
  for (const bool is_spoilt : {false, true}) {
    Rank<Receiver>& target = targets[1];
    for (Value& value :
         std::span(target.values).subspan(target.box.volume(), is_spoilt ? target.box.volume() : 0))
      ++value;
    const auto sums_of = [](const auto& rank, Side side) {
      Checksums checksums(rank.plan, side);
      for (std::uint32_t tensor = 0; tensor < kTensors; ++tensor)
        checksums.add(tensor, rank.end->steady()[tensor]);
      return checksums.sums();
    };
    std::vector<std::string> digests;
    for (std::size_t source = 0; source < 2; ++source) {
      SpotCheck given(sources[source].plan, Side::kSource);
      given.begin(sources[source].end->steady());
      digests.push_back(SpotCheck::sample_layout(target.plan->holdings()).for_target(given.digests(), 1));
      const Checksums::Sums theirs = sums_of(sources[source], Side::kSource)[1];
      const Checksums::Sums own = sums_of(target, Side::kTarget)[source];
      for (std::size_t tensor = 0; tensor < kTensors; ++tensor)
        EXPECT_EQ(own.at(tensor) != theirs.at(tensor), is_spoilt && tensor == 1);
    }
    SpotCheck got(target.plan, Side::kTarget);
    got.begin(target.end->steady());
    EXPECT_EQ(got.compare(digests).value_or(SpotCheck::Mismatch{.tensor = 99, .source = 0}).tensor,
              is_spoilt ? 1U : 99U);
  }
}

struct ChainTest : PushTest {
  ChainTest() : PushTest(true, true) {}
};

// Receivers that are alone on their hosts, and two that share one in the middle.
INSTANTIATE_TEST_SUITE_P(On, ChainTest, testing::Values(Hosts{0, 1, 2, 3, 4, 5}, Hosts{0, 0, 1, 2, 2, 3}));

TEST_P(ChainTest, DenseAndDeltaPushesAreForwardedOrElseSentToEach) {
  for (const bool forwards : {false, true, true}) {
    can_forward = forwards;
    ASSERT_EQ(push(), no_errors);
    EXPECT_EQ(targets[3].end->hears_upstream(), forwards);
    for (std::size_t target = 0; target < 4; ++target) EXPECT_TRUE(is_current(target));
  }
}

TEST_P(ChainTest, TheRestGoRoundAnyReceiverThatQuits) {
  for (std::size_t quitter = 0; quitter < 4; ++quitter) {
    // So that the push is dense, and longer than any ring or socket holds.
    for (auto& source : sources) source.end = std::make_unique<Sender>(source.plan, false, kRingBytes);
    for (std::size_t rank = 0; rank < 6; ++rank) meet(rank);
    const std::vector<std::string> errors = push(quitter + 2);
    EXPECT_EQ(errors[0], concat("target ", quitter, " failed during the push: it quit"));
    for (std::size_t target = 0; target < 4; ++target) EXPECT_EQ(is_current(target), target != quitter);
    ASSERT_EQ(push(), no_errors);
    for (std::size_t target = 0; target < 4; ++target) EXPECT_TRUE(is_current(target));
  }
}

TEST_P(PushTest, ManyThreadsMoveADensePushAndThenADelta) {
  for (const bool is_delta : {false, true}) {
    ASSERT_EQ(push(), no_errors);
    for (std::size_t target = 0; target < 4; ++target) EXPECT_TRUE(is_current(target));
    const std::size_t size = targets[0].values.size() * sizeof(Value);
    EXPECT_EQ(targets[0].end->bytes_moved() < size / 20, is_delta);
  }
}

TEST_P(PushTest, AReceiverThatQuitsStopsNoOtherAndGetsAllNextTime) {
  push();
  const std::vector<std::string> errors = push(2);
  EXPECT_EQ(errors[0], "target 0 failed during the push: it quit");
  for (std::size_t target = 0; target < 4; ++target) EXPECT_EQ(is_current(target), target != 0);
  ASSERT_EQ(push(), no_errors);
  EXPECT_TRUE(is_current(0));
  EXPECT_GT(targets[0].end->bytes_moved(), 10 * targets[1].end->bytes_moved());
}

TEST_P(PushTest, ASenderThatQuitsFailsEveryReceiverAndTheNextPushIsWhole) {
  push();
  const std::vector<std::string> errors = push(1);
  for (std::size_t rank = 2; rank < 6; ++rank)
    EXPECT_EQ(errors[rank], "source 1 failed during the push: it quit");
  ASSERT_EQ(push(), no_errors);
  for (std::size_t target = 0; target < 4; ++target) EXPECT_TRUE(is_current(target));
}

}  // namespace
}  // namespace shoal::transfer
