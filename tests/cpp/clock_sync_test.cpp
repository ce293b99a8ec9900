#include "shoal/agent/clock_sync.h"

#include "shoal/base/limits.h"
#include "support.h"

namespace shoal::test {
namespace {

using std::chrono::hours;
using std::chrono::microseconds;
using std::chrono::seconds;

struct ClockSyncTest : testing::Test {
  void exchange(Duration there, Duration back) {
    ASSERT_TRUE(sync.begin_asking(now));
    ASSERT_FALSE(sync.begin_asking(now));
    const Duration theirs = (now + there).time_since_epoch() + ahead;
    sync.hear(theirs, now += there + back);
  }

  void start() {
    exchange(seconds(3), microseconds(50));
    exchange(microseconds(60), microseconds(40));
    exchange(microseconds(50), seconds(1));
    ASSERT_FALSE(sync.offset());
    exchange(microseconds(900), microseconds(50));
  }

  agent::ClockSync sync;
  Time now{hours(100)};
  Duration ahead = -hours(72);
};

TEST_F(ClockSyncTest, GoesByTheQuickestAnswer) {
  start();
  EXPECT_EQ(sync.offset(), ahead + microseconds(10));
  EXPECT_FALSE(sync.begin_asking(now));
}

TEST_F(ClockSyncTest, FollowsADriftingClockThoughNoAnswerIsAsQuickAgain) {
  start();
  for (int check = 0; check < 1000; ++check) {
    now += limits::kClockCheck;
    ahead += microseconds(250);
    exchange(microseconds(1000), microseconds(1000));
    ASSERT_LT(std::chrono::abs(sync.offset().value_or(Duration{}) - ahead), microseconds(1000));
  }
}

}  // namespace
}  // namespace shoal::test
