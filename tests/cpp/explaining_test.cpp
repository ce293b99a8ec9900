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

}  // namespace
}  // namespace shoal::rpc
