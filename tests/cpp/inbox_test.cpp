#include "shoal/rpc/inbox.h"

#include <array>

#include "shoal/base/text.h"
#include "support.h"

namespace shoal::rpc {
namespace {

using Lines = std::vector<std::string>;

struct InboxTest : testing::Test {
  Lines take_turns() {
    constexpr std::array kKinds{"start", "resume", "close", "stop"};
    Lines lines;
    while (const auto turn = inbox.take_turn()) {
      lines.emplace_back(kKinds.at(static_cast<std::size_t>(turn->kind)));
      if (turn->task) lines.back() += concat(" ", turn->task->invoke.call);
    }
    return lines;
  }

  Inbox inbox;
};

TEST_F(InboxTest, NothingOvertakesACallThatLacksItsInputs) {
  inbox.on(Invoke{.call = 1, .fed = false});
  inbox.on(Invoke{.call = 2});
  inbox.on(Stop{});
  EXPECT_FALSE(inbox.has_turn());
  inbox.on(Feed{.call = 1, .inputs = {{Blob("input")}}});
  EXPECT_EQ(inbox.take_turn().value().task->invoke.inputs.at(0).at(0).heap_bytes(), "input");
  EXPECT_EQ(take_turns(), (Lines{"start 2", "stop"}));
}

TEST_F(InboxTest, AHeldCallKeepsItsPlace) {
  for (const CallId call : {1U, 2U, 3U}) inbox.on(Invoke{.call = call});
  EXPECT_TRUE(inbox.hold(2));
  EXPECT_EQ(take_turns(), Lines{"start 1"});
  inbox.on(Release{2});
  EXPECT_EQ(take_turns(), (Lines{"start 2", "start 3"}));
}

TEST_F(InboxTest, ACallThatHasStartedCannotBeHeld) {
  inbox.on(Invoke{.call = 1});
  take_turns();
  EXPECT_FALSE(inbox.hold(1));
  inbox.finish(1);
  EXPECT_FALSE(inbox.hold(1));
}

TEST_F(InboxTest, ADroppedCallNeverRunsAndFreesItsArgumentsAtOnce) {
  const auto pool = std::make_shared<memory::Pool>(memory::ArenaFile::create(), 0);
  inbox.on(Invoke{.call = 1});
  inbox.on(Invoke{.call = 2, .arguments = pool->allocate(test::kLarge)});
  inbox.on(Resume{.call = 2});
  inbox.on(Invoke{.call = 3});
  inbox.drop(2);
  EXPECT_EQ(pool->usage().leased, 0U);
  EXPECT_EQ(take_turns(), (Lines{"start 1", "start 3"}));
}

TEST_F(InboxTest, AStreamsTurnsQueueLikeCallsButItLearnsOfItsClosingAtOnce) {
  inbox.on(Invoke{.call = 1, .kind = CallKind::kStream});
  const Turn start = inbox.take_turn().value();
  EXPECT_EQ(start.items, limits::kStreamWindow);
  inbox.on(Resume{.call = 1, .items = 8});
  inbox.on(Invoke{.call = 2});
  EXPECT_FALSE(start.task->closing);
  inbox.on(Resume{.call = 1});
  EXPECT_TRUE(start.task->closing);
  EXPECT_EQ(take_turns(), (Lines{"resume 1", "start 2", "close 1"}));
}

}  // namespace
}  // namespace shoal::rpc
