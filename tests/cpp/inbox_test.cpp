#include "shoal/rpc/inbox.h"

#include <array>

#include "shoal/base/text.h"
#include "support.h"

namespace shoal::rpc {
namespace {

using Lines = std::vector<std::string>;

struct InboxTest : testing::Test {
  Lines take_all() {
    constexpr std::array kKinds{"start", "resume", "close", "stop"};
    Lines lines;
    while (const auto work = inbox.take_work()) {
      lines.emplace_back(kKinds.at(static_cast<std::size_t>(work->kind)));
      if (work->task) lines.back() += concat(" ", work->task->invoke.call);
    }
    return lines;
  }

  Inbox inbox;
};

TEST_F(InboxTest, NothingOvertakesACallThatLacksItsInputs) {
  inbox.on(Invoke{.call = 1, .fed = false});
  inbox.on(Invoke{.call = 2});
  inbox.on(Stop{});
  EXPECT_FALSE(inbox.has_work());
  inbox.on(Feed{.call = 1, .inputs = {{Blob("input")}}});
  EXPECT_EQ(inbox.take_work().value().task->invoke.inputs.at(0).at(0).heap_bytes(), "input");
  EXPECT_EQ(take_all(), (Lines{"start 2", "stop"}));
}

TEST_F(InboxTest, AHeldCallKeepsItsPlace) {
  for (const CallId call : {1U, 2U, 3U}) inbox.on(Invoke{.call = call});
  EXPECT_TRUE(inbox.hold(2));
  EXPECT_EQ(take_all(), Lines{"start 1"});
  inbox.on(Release{2});
  EXPECT_EQ(take_all(), (Lines{"start 2", "start 3"}));
}

TEST_F(InboxTest, ACallThatHasStartedCannotBeHeld) {
  inbox.on(Invoke{.call = 1});
  take_all();
  EXPECT_FALSE(inbox.hold(1));
  inbox.finish(1);
  EXPECT_FALSE(inbox.hold(1));
}

TEST_F(InboxTest, ADroppedCallNeverRunsAndFreesItsArgumentsAtOnce) {
  const auto allocator = std::make_shared<memory::Allocator>(memory::ArenaFile::create(), 0);
  inbox.on(Invoke{.call = 1});
  inbox.on(Invoke{.call = 2, .arguments = allocator->allocate(test::kLarge)});
  inbox.on(Resume{.call = 2});
  inbox.on(Invoke{.call = 3});
  inbox.drop(2);
  EXPECT_EQ(allocator->usage().leased, 0U);
  EXPECT_EQ(take_all(), (Lines{"start 1", "start 3"}));
}

TEST_F(InboxTest, AStreamsResumesQueueLikeCallsButItLearnsOfItsClosingAtOnce) {
  inbox.on(Invoke{.call = 1, .kind = CallKind::kStream});
  const WorkItem start = inbox.take_work().value();
  EXPECT_EQ(start.items, limits::kStreamWindow);
  inbox.on(Resume{.call = 1, .items = 8});
  inbox.on(Invoke{.call = 2});
  EXPECT_FALSE(start.task->closing);
  inbox.on(Resume{.call = 1});
  EXPECT_TRUE(start.task->closing);
  EXPECT_EQ(take_all(), (Lines{"resume 1", "start 2", "close 1"}));
}

}  // namespace
}  // namespace shoal::rpc
