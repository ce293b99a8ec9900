// The evidence that the agent reads: stacks, and the kernel's count of out-of-memory kills.
#include <unistd.h>

#include "shoal/agent/oom_watch.h"
#include "shoal/agent/stacks.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/resources.h"
#include "support.h"

namespace shoal::agent {
namespace {

constexpr std::string_view kPackage = "/env/lib/python3.11/site-packages/shoal";
constexpr std::string_view kCrash = R"(Current thread 0x01 (most recent call first):
  File "/code/earlier.py", line 1 in look
Fatal Python error: Segmentation fault

Thread 0x03 (most recent call first):
  File "/code/other.py", line 2 in idle

Current thread 0x02 (most recent call first):
  File "/env/lib/python3.11/site-packages/fast/ops.py", line 9 in launch
  File "/code/a", line 5 in b.py", line 57 in check
  File "/env/lib/python3.11/site-packages/shoal/_worker/server.py", line 3 in run

Thread 0x01 (most recent call first):
  File "/code/main.py", line 4 in wait
)";

TEST(Stacks, ACrashNamesTheUsersLineOnItsOwnThreadAndTheLibraryUnderIt) {
  const StackDump dump = parse_stacks(kCrash, kPackage);
  EXPECT_TRUE(dump.crashed);
  EXPECT_EQ(dump.threads.size(), 3U);
  EXPECT_EQ(dump.last_line(), "/code/a\", line 5 in b.py:57 in check, inside fast/ops.py:9 in launch");
}

TEST(Stacks, ShoalsOwnFramesAreNeverTheLastLine) {
  const std::string text =
      concat("Stack (most recent call first):\n  File \"", kPackage, "/_worker/server.py\", line 3 in run\n");
  EXPECT_EQ(parse_stacks(text, kPackage).threads.at(0).size(), 1U);
  EXPECT_EQ(parse_stacks(text, kPackage).last_line(), "");
}

TEST(Stacks, DamagedTextGivesNoMoreThreadsThanItHad) {
  test::for_seeds(300, [](test::Random& random) {
    std::string text(kCrash.substr(0, random.between(1, kCrash.size())));
    text.erase(random.between(0, text.size() - 1), random.between(0, 40));
    text.insert(random.between(0, text.size()), random.bytes(random.between(0, 4)));
    const StackDump dump = parse_stacks(text, kPackage);
    EXPECT_LE(dump.threads.size(), 4U);
    EXPECT_LT(dump.last_line().size(), text.size() + 1);
  });
}

using Verdict = OomWatch::Verdict;

// A version 2 hierarchy in a folder, since few machines let a test make a real one.
struct OomWatchTest : testing::Test {
  OomWatchTest() {
    root.write("proc/self/cgroup", "0::/job\n");
    root.write("proc/meminfo", "MemTotal: 1000000 kB\n");
    root.write("sys/fs/cgroup/job/memory.max", "4096\n");
    root.write("sys/fs/cgroup/job/cgroup.procs", concat(::getpid(), "\n"));
    count(7);
  }
  void count(int kills) const {
    root.write("sys/fs/cgroup/job/memory.events", concat("oom 9\noom_kill ", kills, "\noom_group_kill 0\n"));
  }

  test::TempFolder root;
  Time now = Clock::now();
};

TEST_F(OomWatchTest, EachNewKillExplainsOneDeath) {
  OomWatch watch(::getpid(), root.path());
  EXPECT_EQ(watch.claim(now), Verdict::kNo);
  count(8);
  EXPECT_EQ(watch.claim(now), Verdict::kYes);
  EXPECT_EQ(watch.claim(now), Verdict::kNo);
  EXPECT_EQ(sys::memory_limit(root.path()).bytes, 4096U);
}

TEST_F(OomWatchTest, AnOldKillExplainsNothing) {
  OomWatch watch(::getpid(), root.path());
  count(8);
  watch.look(now);
  EXPECT_EQ(watch.claim(now + (2 * limits::kOomMemory)), Verdict::kNo);
}

TEST_F(OomWatchTest, AStrangerInTheCgroupMakesItOnlyProbable) {
  OomWatch watch(::getpid(), root.path());
  root.write("sys/fs/cgroup/job/cgroup.procs", concat(::getpid(), "\n1\n"));
  count(8);
  EXPECT_EQ(watch.claim(now), Verdict::kProbably);
}

}  // namespace
}  // namespace shoal::agent
