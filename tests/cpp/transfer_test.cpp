// Plans, and pushes between threads that have no agent or driver.

#include <algorithm>
#include <deque>
#include <thread>

#include "loopback.h"
#include "shoal/base/text.h"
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

// Two sources by rows, and two replicas of each of two targets by columns. End memories are shared and not
// opened, since TSan tells memory apart by address.
struct PushTest : testing::TestWithParam<Hosts> {
  static constexpr std::uint32_t kTensors = 3;
  static constexpr std::size_t kRingBytes = 64 * limits::kKiB;

  template <class End>
  struct Rank {
    Box box;
    std::unique_ptr<End> end;
    std::shared_ptr<const EndMemory> memory = std::make_shared<EndMemory>();
    std::vector<Value> values = std::vector<Value>(kTensors * box.volume());
  };

  explicit PushTest(bool deltas = true) {
    const Holdings holdings = holdings_of(kTensors, shape, strips(shape, 0, 2), strips(shape, 1, 2));
    for (std::uint32_t rank = 0; rank < 2; ++rank) {
      const auto plan = std::make_shared<Reshard>(holdings, Side::kSource, rank);
      sources.push_back(
          {.box = strips(shape, 0, 2)[rank], .end = std::make_unique<Sender>(plan, deltas, kRingBytes)});
      senders.push_back({.label = concat("source ", rank), .memory = sources.back().memory});
    }
    for (std::uint32_t rank = 0; rank < 4; ++rank) {
      const auto plan = std::make_shared<Reshard>(holdings, Side::kTarget, rank % 2);
      targets.push_back(
          {.box = strips(shape, 1, 2)[rank % 2], .end = std::make_unique<Receiver>(plan, kRingBytes)});
      receivers.push_back(
          {.label = concat("target ", rank), .memory = targets.back().memory, .target = rank % 2});
    }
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

  void connect_hosts() {
    for (std::size_t source = 0; source < 2; ++source) {
      for (std::size_t target = 2; target < 6; ++target) {
        if (GetParam()[source] != GetParam()[target])
          std::tie(sockets[source][target], sockets[target][source]) = test::tcp_pair();
      }
    }
  }

  std::vector<Peer> as_seen_by(std::size_t rank, const std::vector<Peer>& side, std::size_t first) {
    std::vector<Peer> seen;
    for (std::size_t other = first; other < first + side.size(); ++other) {
      Peer peer = side[other - first];
      peer.host = GetParam()[other];
      if (sys::Fd& socket = sockets[rank][other]) {
        peer.memory = nullptr;
        peer.connection = std::make_shared<Connection>(std::move(socket), "there", std::chrono::minutes(2));
      }
      if (peer.connection || peer.host == GetParam()[rank]) seen.push_back(peer);
    }
    return seen;
  }

  template <class End>
  void begin(Rank<End>& rank, std::size_t number) {
    rank.end->begin({rank.memory,
                     as_seen_by(number, senders, 0),
                     as_seen_by(number, receivers, 2),
                     {.series = 7, .number = round},
                     GetParam() != Hosts{}});
    for (std::uint32_t tensor = 0; tensor < kTensors; ++tensor) {
      const memory::Array array{.item_size = sizeof(Value), .shape = rank.box.extent, .strides = {0, 0}};
      rank.end->bind(
          tensor, {array.packed_at(reinterpret_cast<std::byte*>(&rank.values[tensor * rank.box.volume()]))});
    }
  }

  // Returns each rank's error, sources first. `quitter` gives up after the first tensor, and `refuser` at
  // once.
  std::vector<std::string> push(std::size_t quitter = 99, std::size_t refuser = 99) {
    ++round;
    connect_hosts();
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
      begin(sources[rank], rank);
      threads.emplace_back([&, rank, &end = *sources[rank].end] {
        run(end, rank, [&] {
          end.offer(0, {}, "");
          end.start(test::patience());
          move(end, rank);
          end.finish(test::patience());
        });
      });
    }
    for (std::size_t rank = 2; rank < 6; ++rank) {
      begin(targets[rank - 2], rank);
      threads.emplace_back([&, rank, &end = *targets[rank - 2].end] {
        run(end, rank, [&] {
          end.wait_for_offers(test::patience());
          end.accept(0, true, true);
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
  std::array<std::array<sys::Fd, 6>, 6> sockets;  // by owner and peer, until a push takes them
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
  const Holdings holdings = holdings_of(kTensors, shape, strips(shape, 0, 2), strips(shape, 1, 2));
  sources[0].end =
      std::make_unique<Sender>(std::make_shared<Reshard>(holdings, Side::kSource, 0), false, kRingBytes / 2);
  const std::vector<std::string> errors = push();
  for (const std::string& error : errors) EXPECT_NE(error, "");
  EXPECT_TRUE(test::has(errors[0], "source 0 sent a segment that is not as it was planned"));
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
