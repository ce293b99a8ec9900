// The bookkeeping that keeps starts, exits and failures linear in the number of ranks.
#include <csignal>
#include <numeric>

#include "sequencer_rig.h"
#include "shoal/rpc/environments.h"
#include "shoal/rpc/held_starts.h"

namespace shoal::rpc {
namespace {

struct ManyRanksTest : testing::Test, Rig {
  Workers grow_to(std::uint32_t ranks) {
    for (std::uint32_t rank = kWorkers; rank < ranks; ++rank)
      sequencer.registry().add({.mesh = "mesh", .rank = rank});
    Workers all(ranks);
    std::iota(all.begin(), all.end(), 1);
    return all;
  }
  std::string last_text() { return std::get<FailedAlike>(sent[kDriver].back()).text; }
};

TEST_F(ManyRanksTest, RanksThatFailAlikeAreNamedInFewMessagesAndNoneIsLeftOut) {
  constexpr std::uint32_t kRanks = 4096;
  submit(1, grow_to(kRanks));
  raises(1, 1, 0, "same");
  sequencer.on_probed(1);
  for (std::uint32_t rank = 1; rank < kRanks - 2; ++rank) raises(rank + 1, 1, rank, "same");
  EXPECT_LT(sent[kDriver].size(), kRanks / 10);

  ASSERT_TRUE(sequencer.wants_ticks());
  sequencer.tick();
  EXPECT_EQ(last_text(), "mesh[0-4093] on host failed in step(), call 1.");
  EXPECT_FALSE(sequencer.wants_ticks());

  raises(kRanks - 1, 1, kRanks - 2, "same");
  returns(kRanks, 1, kRanks - 1);
  EXPECT_EQ(last_text(), "mesh[0-4094] on host failed in step(), call 1.");
}

TEST_F(ManyRanksTest, AnExitFindsTheCallsMadeSinceAnEarlierOne) {
  submit(1, grow_to(16));
  sequencer.on_exit(16, {.signal = SIGKILL});
  submit(2, Workers{2, 1});
  submit(3, Workers{1});
  returns(1, 3, 0);
  submit(call_from(1, 1), Workers{3}, CallKind::kStream);
  sent.clear();
  sequencer.on_exit(1, {.signal = SIGKILL});
  EXPECT_EQ(take(kDriver), Lines{"Failed 2"});
  EXPECT_EQ(take(3), Lines{"Resume 1.1"});
  EXPECT_EQ(sequencer.replies_due(1), 14U);
}

TEST_F(ManyRanksTest, APushToEachRankByItselfWaitsForJustThatRanksEarlierCalls) {
  constexpr std::uint32_t kRanks = 200;
  grow_to(kRanks);
  submit(1, Workers{kRanks - 2, kRanks - 1});
  returns(kRanks - 2, 1, 0);
  sent.clear();
  for (WorkerId worker = 1; worker <= kRanks; ++worker) submit(1 + worker, {worker}, CallKind::kPush);
  EXPECT_EQ(take(kRanks - 2), Lines{});
  EXPECT_EQ(take(kRanks - 1), Lines{});
  EXPECT_EQ(take(kRanks), Lines{"Invoke 201"});
  returns(kRanks - 1, 1, 1);
  EXPECT_EQ(take(kRanks - 2), Lines{"Invoke 199"});
  EXPECT_EQ(take(kRanks - 1), Lines{"Invoke 200"});
}

TEST_F(ManyRanksTest, ALargeRouteThatHasBeenUsedStillSeesDeathsAndRestarts) {
  const auto route = std::make_shared<const Route>(route_to(grow_to(100), "step"));
  const auto call = [&](CallId id) {
    sent.clear();
    sequencer.handle(kDriver, Submit{.call = id, .route = route});
  };
  call(1);
  sequencer.on_exit(100, {.signal = SIGKILL});
  call(2);
  EXPECT_EQ(take(kDriver), Lines{"Failed 2"});
  EXPECT_EQ(take(1), Lines{});

  const WorkerId heir = sequencer.registry().add({.mesh = "mesh", .rank = 99, .origin = 100});
  submit(3, Workers{heir}, CallKind::kConstructor);
  call(4);
  call(5);
  EXPECT_EQ(take(heir), Lines{"Invoke 5"});
}

TEST_F(ManyRanksTest, AMeshIsLookedUpAfreshAfterEachChange) {
  Registry& registry = sequencer.registry();
  registry.publish("mesh", {1, 2}, Blob("handle"));
  EXPECT_TRUE(registry.is_taken("mesh"));
  sequencer.stop(2);
  EXPECT_FALSE(registry.is_taken("mesh"));
  EXPECT_TRUE(registry.find("mesh").empty());
  registry.put_in_place(registry.add({.mesh = "mesh", .rank = 1, .origin = 2}));
  EXPECT_EQ(registry.find("mesh").heap_bytes(), "handle");
}

TEST(HeldStartsTest, AWorkerIsHeldOnlyForOtherHostsAndItsAgentHearsOnlyOfItsOwn) {
  Registry registry;
  for (const HostId host : {1U, 1U, 2U, 2U}) registry.add({.mesh = "old", .host = host});
  HeldStarts held;
  const auto batch = held.begin({.gone = {1, 2, 3, 4}}, registry, {1, 2, 3});

  const Precondition first = batch->add(11, 1);
  EXPECT_EQ(first.gone, (Workers{1, 2}));
  EXPECT_TRUE(first.is_held);
  EXPECT_EQ(batch->add(12, 2).gone, (Workers{3, 4}));
  EXPECT_TRUE(batch->add(13, 3).is_held);

  EXPECT_EQ(held.on_exit(1, 1), Workers{});
  EXPECT_EQ(held.on_exit(3, 2), Workers{11});
  EXPECT_FALSE(batch->add(14, 1).is_held);
  EXPECT_EQ(held.on_exit(2, 1), (Workers{12, 13}));
}

TEST(EnvironmentsTest, ALaunchWithOnlyChangesGetsTheRestFromTheLastOfItsKind) {
  Environments environments;
  const auto completed = [&](const Lines& own, const Lines& fork_servers, bool has_only_changes) {
    Launch launch{.has_only_changes = has_only_changes};
    launch.command.environment = own;
    launch.fork_server.command.environment = fork_servers;
    environments.complete(launch);
    return std::pair(launch.command.environment, launch.fork_server.command.environment);
  };
  completed({"RANK=0", "A=b=c", "GONE=1"}, {"F=1"}, false);
  EXPECT_EQ(completed({"RANK=1", "GONE", "EMPTY="}, {}, true),
            std::pair(Lines{"A=b=c", "EMPTY=", "RANK=1"}, Lines{"F=1"}));
  EXPECT_EQ(completed({"RANK=0"}, {}, false), std::pair(Lines{"RANK=0"}, Lines{}));
}

}  // namespace
}  // namespace shoal::rpc
