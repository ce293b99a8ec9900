// What the sequencer says of long waits, asked or not.
#include "sequencer_rig.h"
#include "shoal/base/limits.h"

namespace shoal::rpc {
namespace {

using test::has;

constexpr auto kQuietTicks = limits::kQuietWait / limits::kTick;

struct ExplainingTest : testing::Test, Rig {
  std::string said_in(std::int64_t ticks) {
    return test::stderr_of([&] {
      for (std::int64_t tick = 0; tick < ticks; ++tick) sequencer.tick();
    });
  }
  void put(CallId call, QueueId queue) {
    submit(call, Route{.kind = CallKind::kPut, .method = "put", .targets = {}, .queue = queue});
  }
};

TEST_F(ExplainingTest, APushThatWaitsForAsyncCallsSaysSoOnce) {
  submit(1, Workers{1});
  sequencer.handle(1, Suspended{.call = 1});
  submit(2, {1, 2}, CallKind::kPush);
  EXPECT_TRUE(sequencer.wants_ticks());
  EXPECT_EQ(said_in(kQuietTicks - 1), "");
  const std::string said = said_in(1);
  EXPECT_TRUE(has(said, "has waited 10 s for 1 open async call, such as step(), call 1"));
  EXPECT_TRUE(has(said, "mesh.pool()"));
  EXPECT_EQ(said_in(2 * kQuietTicks), "");
}

TEST_F(ExplainingTest, APushBehindAPlainCallIsOrdinary) {
  submit(1, Workers{1});
  submit(2, {1, 2}, CallKind::kPush);
  EXPECT_EQ(said_in(2 * kQuietTicks), "");
}

TEST_F(ExplainingTest, AFullQueueSaysSoOnce) {
  const QueueId queue = sequencer.open_queue("episodes", 1, 100);
  put(1, queue);
  put(call_from(2, 1), queue);
  EXPECT_TRUE(sequencer.wants_ticks());
  EXPECT_EQ(said_in(kQuietTicks - 1), "");
  const std::string said = said_in(1);
  EXPECT_TRUE(has(said, "queue 'episodes' is full with 1 item"));
  EXPECT_TRUE(has(said, "mesh[1] has waited 10 s to put"));
  EXPECT_EQ(said_in(2 * kQuietTicks), "");

  const QueueSurvey survey = sequencer.inspector().census().queues.at(0);
  EXPECT_EQ(survey.waiting_puts, 1U);
  EXPECT_EQ(survey.producers, (Workers{kDriver, 2}));
}

TEST_F(ExplainingTest, ASurveyOfManyCallsIsShortAndHasTheOddOneOut) {
  constexpr CallId kCalls = 10'000;
  for (CallId call = 1; call <= kCalls; ++call) submit(call, Workers{1});
  submit(kCalls + 1, Workers{2});
  const std::vector<CallSurvey> calls = sequencer.inspector().survey({});
  EXPECT_EQ(calls.size(), limits::kSurveyedCalls + 1);
  EXPECT_EQ(calls.back().id, kCalls + 1);
}

TEST_F(ExplainingTest, AQueueNamesEveryLivingProducerHoweverManyTheyAre) {
  constexpr WorkerId kRanks = limits::kSurveyedOrigins + 100;
  for (std::uint32_t rank = kWorkers; rank < kRanks; ++rank)
    sequencer.registry().add({.mesh = "mesh", .rank = rank});
  const QueueId queue = sequencer.open_queue("episodes", kRanks, 100);
  for (WorkerId worker = 1; worker <= kRanks; ++worker) put(call_from(worker, 1), queue);
  EXPECT_EQ(sequencer.inspector().census().queues.at(0).producers.size(), kRanks);

  for (WorkerId worker = 2; worker <= kRanks; ++worker) sequencer.registry()[worker].has_exited = true;
  const Workers kept = sequencer.inspector().census().queues.at(0).producers;
  EXPECT_EQ(kept.size(), limits::kSurveyedOrigins + 1);
  EXPECT_EQ((Workers{kept.front(), kept.at(1)}), (Workers{1, 101}));
}

TEST_F(ExplainingTest, AWaitForManyRanksIsExplainedInAFewLines) {
  Workers all{1, 2, 3, 4};
  while (all.size() < 1000) {
    all.push_back(sequencer.registry().add({.mesh = "mesh", .rank = static_cast<std::uint32_t>(all.size())}));
  }
  for (WorkerId worker = 2; worker <= 1000; worker += 2) submit(worker, Workers{worker});
  submit(1001, all);
  sequencer.handle(kDriver, Explain{.call = 1002, .about = 1001});
  const std::string text = test::text_of(take_only<Finished>(kDriver).results.at(0));
  EXPECT_TRUE(has(text, "mesh[0,2,4,6,8,10,12,14 and 492 more] on host: running it"));
  EXPECT_TRUE(has(text, "mesh[13] on host: still at step(), call 14\n  and 493 more, at later calls"));
}

}  // namespace
}  // namespace shoal::rpc
