// A host's records on their way to the head's copies.
#include "shoal/agent/kept_records.h"

#include <sstream>

#include "shoal/agent/record_copies.h"
#include "shoal/base/text.h"
#include "shoal/recorder/event.h"
#include "support.h"

namespace shoal::agent {
namespace {

struct KeptRecordsTest : testing::Test {
  void append(const std::string& name, const std::string& bytes, std::size_t limit = limits::kLogFileBytes) {
    kept.take({.path = "/there/" + name, .limit = limit, .header = "", .bytes = bytes});
  }

  // Returns whether there was a message.
  bool pass_one(bool all) {
    const std::optional<ToHead> message = kept.next(all);
    if (!message) return false;
    if (const auto* piece = std::get_if<RecordPiece>(&*message)) copies.take(*piece);
    if (const auto* removed = std::get_if<RecordRemoved>(&*message)) copies.take(*removed);
    if (const auto* done = std::get_if<Fetched>(&*message)) fetched.push_back(done->number);
    return true;
  }

  void pass(bool all = false) {
    while (pass_one(all)) {
    }
  }

  [[nodiscard]] std::string copy(const std::string& name) const {
    return sys::read_file(folder / (name + ".old")).value_or("") + sys::read_file(folder / name).value_or("");
  }

  test::TempFolder folder;
  KeptRecords kept;
  RecordCopies copies{folder.path()};
  std::vector<std::uint64_t> fetched;
  Time now = Clock::now();
};

std::string lines_from(int& next, std::size_t count) {
  std::string lines;
  for (; count > 0; --count) lines += concat(next++, " and so on\n");
  return lines;
}

TEST_F(KeptRecordsTest, ACopyHasWholeEntriesInOrderAndNeverLosesItsLatest) {
  test::for_seeds(20, [this](test::Random& random) {
    const std::string name = concat("worker-", random.between(1, 1 << 30), ".log");
    std::string whole;
    int next = 0;
    int latest = -1;
    for (int step = 0; step < 20; ++step) {
      const std::string lines = lines_from(next, random.one_in(4) ? random.between(1, 9000) : 3);
      whole += lines;
      append(name, lines);
      if (random.one_in(2)) kept.want_tails(name, "", random.between(1, 3000), now);
      pass_one(random.one_in(3));
      std::istringstream copied(copy(name));
      int last = -1;
      for (std::string line; std::getline(copied, line);) {
        ASSERT_LT(std::exchange(last, std::stoi(line)), std::stoi(line));
        ASSERT_TRUE(line.ends_with(" and so on"));
      }
      ASSERT_GE(last, std::exchange(latest, last));
    }
    pass(true);
    EXPECT_TRUE(copy(name) == whole);
  });
}

TEST_F(KeptRecordsTest, EventsAreCutOnlyBetweenEvents) {
  const std::string events = test::Random(1).bytes(2000 * sizeof(recorder::Event));
  append("worker-1.events", events);
  kept.want_tails("", "", sizeof(recorder::Event) + 1, now);
  pass();
  EXPECT_TRUE(copy("worker-1.events") == events.substr(1998 * sizeof(recorder::Event)));
  pass_one(true);
  EXPECT_EQ(copy("worker-1.events").size() % sizeof(recorder::Event), 0);
}

TEST_F(KeptRecordsTest, KeepsNoMoreOfAFileThanItsCopyWould) {
  constexpr std::size_t kLimit = 4 * limits::kRecordPiece;
  int next = 0;
  std::string whole;
  while (whole.size() < 10 * kLimit) whole += lines_from(next, 1000);
  append("worker-1.log", whole, kLimit);
  int pieces = 0;
  while (pass_one(true)) ++pieces;
  EXPECT_LE(pieces, 10);
  EXPECT_GE(copy("worker-1.log").size(), kLimit - limits::kRecordPiece);
  EXPECT_TRUE(whole.ends_with(copy("worker-1.log")));
}

TEST_F(KeptRecordsTest, ALaterFetchGoesFirstAndAFollowedFileGetsNoTail) {
  int next = 0;
  const std::string lines = lines_from(next, 20000);
  for (const char* name : {"worker-1.log", "worker-2.log", "worker-2.events"}) append(name, lines);
  kept.set_fetches({{.number = 1, .suffix = ".log"}, {.number = 2, .suffix = ".log", .workers = {1}}}, now);
  while (fetched.empty()) pass_one(false);
  EXPECT_EQ(fetched, std::vector<std::uint64_t>{2});
  EXPECT_TRUE(copy("worker-1.log") == lines);
  EXPECT_EQ(copy("worker-2.log"), "");
  pass();
  EXPECT_EQ(copy("worker-2.events"), "");

  append("worker-1.log", lines);
  kept.want_tails("worker-1.", "", 100, now);
  pass();
  EXPECT_TRUE(copy("worker-1.log") == lines + lines);
  append("worker-1.log", "");
  pass();
  EXPECT_EQ(copy("worker-1.log"), "");
}

TEST_F(KeptRecordsTest, AFileIsFollowedFromWhenItsFetchIsDone) {
  int next = 0;
  const std::string lines = lines_from(next, 1000);
  const auto gets_only_a_tail = [&] {
    const std::size_t before = copy("worker-1.log").size();
    append("worker-1.log", lines);
    kept.want_tails("", "", 100, now);
    pass();
    return copy("worker-1.log").size() < before + lines.size();
  };
  kept.set_fetches({{.number = 1, .suffix = ".log", .workers = {1}}}, now);
  now += 2 * limits::kFollowing;
  EXPECT_FALSE(gets_only_a_tail());
  kept.set_fetches({}, now);
  now += limits::kFollowing / 2;
  EXPECT_FALSE(gets_only_a_tail());
  now += limits::kFollowing;
  EXPECT_TRUE(gets_only_a_tail());
}

}  // namespace
}  // namespace shoal::agent
