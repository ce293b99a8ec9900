#include "shoal/recorder/recorder.h"

#include <algorithm>
#include <span>
#include <thread>

#include "shoal/recorder/drain.h"
#include "shoal/sys/report.h"
#include "support.h"

namespace shoal::test {
namespace {

using recorder::Drain;
using recorder::Event;
using recorder::FileHeader;
using recorder::Kind;
using recorder::Outcome;
using recorder::Recorder;
using recorder::Topic;
using Calls = std::vector<std::uint64_t>;

struct RecorderTest : testing::Test {
  // Every field follows from the event's number, so that a torn event shows.
  void record(std::uint64_t count) {
    for (const std::uint64_t end = recorded + count; recorded < end; ++recorded) {
      writer.record({.start = Duration(recorded + 1),
                     .id = recorded,
                     .parent = ~recorded,
                     .topic = Topic::of(Kind::kCall, std::to_string(recorded))});
    }
  }

  void finish(Kind kind, std::string_view name, Outcome outcome = Outcome::kReturned) {
    writer.record({.length = std::chrono::seconds(4),
                   .queued = Seconds(8),
                   .unpacking = Seconds(0.5),
                   .packing = Seconds(0.25),
                   .outcome = outcome,
                   .topic = Topic::of(kind, name)});
  }

  static bool is_whole(const Event& event) {
    return event.parent == ~event.id && event.start == Duration(event.id + 1) &&
           event.topic.name() == std::to_string(event.id);
  }

  sys::Fd memory = Recorder::create_memory();
  Recorder writer{memory};
  Recorder reader{memory};
  std::uint64_t recorded = 0;
};

TEST_F(RecorderTest, GivesEachEventOnceAndCutsLongNames) {
  finish(Kind::kCall, std::string(100, 'm'), Outcome::kRaised);
  const std::vector<Event> events = reader.read_new();
  ASSERT_EQ(events.size(), 1U);
  EXPECT_EQ(events[0].outcome, Outcome::kRaised);
  EXPECT_EQ(events[0].topic.name(), std::string(43, 'm'));
  EXPECT_TRUE(reader.read_new().empty());
}

TEST_F(RecorderTest, KeepsTheLatestEventsAndAGapForTheRest) {
  record(2);
  reader.read_new();
  record((3 * limits::kRecorderEvents) + 5);
  const std::vector<Event> events = reader.read_new();
  // The oldest slot is the next to be written, so a reader cannot trust it.
  ASSERT_EQ(events.size(), limits::kRecorderEvents);
  std::uint64_t expected = recorded - (events.size() - 1);
  const Event& gap = events[0];
  EXPECT_EQ(gap.topic.kind, Kind::kGap);
  EXPECT_EQ(gap.id, expected - 2);
  EXPECT_EQ(gap.start, Duration(2));
  EXPECT_EQ(gap.start + gap.length, events[1].start);
  for (const Event& event : std::span(events).subspan(1)) {
    ASSERT_TRUE(is_whole(event));
    ASSERT_EQ(event.id, expected++);
  }
}

TEST_F(RecorderTest, AConcurrentReaderSeesOrCountsEveryEventInOrder) {
  constexpr std::uint64_t kEvents = 10 * limits::kRecorderEvents;
  const std::jthread writing([this] { record(kEvents); });
  // Through the writer's mapping, since TSan tells memory apart by address.
  for (std::uint64_t next = 0; next < kEvents; std::this_thread::yield()) {
    for (const Event& event : writer.read_new()) {
      if (event.topic.kind == Kind::kGap) {
        next += event.id;
        continue;
      }
      ASSERT_TRUE(is_whole(event));
      ASSERT_EQ(event.id, next++);
    }
  }
}

TEST_F(RecorderTest, ShowsAsManyOpenEventsAsThereIsRoomFor) {
  std::vector<std::size_t> shown;
  for (std::uint64_t id = 0; id <= limits::kShownOpenEvents; ++id) shown.push_back(writer.begin({.id = id}));
  EXPECT_EQ(reader.open_events().size(), limits::kShownOpenEvents);
  for (const std::size_t place : std::span(shown).subspan(1)) writer.end(place, {});
  writer.begin({.id = 1000});
  const std::vector<Event> open = reader.open_events();
  ASSERT_EQ(open.size(), 2U);
  EXPECT_EQ(std::pair(open[0].id, open[1].id), std::pair(0UL, 1000UL));
}

TEST_F(RecorderTest, TotalsCountWhatTheRingHasLost) {
  constexpr std::size_t kCalls = 2 * limits::kRecorderEvents;
  for (std::size_t call = 1; call < kCalls; ++call) finish(Kind::kStream, "talk");
  finish(Kind::kStream, "talk", Outcome::kRaised);
  finish(Kind::kPush, "push", Outcome::kPaused);
  const std::vector<recorder::Total> totals = reader.totals();
  ASSERT_EQ(totals.size(), 2U);
  const auto figures = [](const recorder::Total& total) {
    return std::tuple(total.calls, total.raised, total.queued, total.moving, total.running, total.longest);
  };
  EXPECT_EQ(figures(totals[0]), std::tuple(kCalls, 1U, 8.0 * kCalls, 0.75 * kCalls, 3.25 * kCalls, 4.0));
  EXPECT_EQ(figures(totals[1]), std::tuple(0U, 0U, 8.0, 4.0, 0.0, 4.0));
}

TEST_F(RecorderTest, EndlessNamesShareOneTotalAndLeaveRoomForMethods) {
  constexpr std::size_t kNames = 3 * limits::kRecordedTopics;
  for (const Kind kind : {Kind::kSpan, Kind::kCall, Kind::kSpan}) {
    for (std::size_t name = 0; name < kNames; ++name) finish(kind, std::to_string(name));
  }
  std::uint64_t counted = 0;
  for (const recorder::Total& total : reader.totals()) counted += total.calls;
  EXPECT_EQ(counted, 3 * kNames);
  EXPECT_EQ(std::ranges::count(reader.totals(), Topic::of(Kind::kCall, "0"), &recorder::Total::topic), 1);
}

struct DrainTest : RecorderTest {
  static Calls calls_in(const std::string& file) {
    const std::string bytes = sys::read_file(file).value();
    EXPECT_EQ(bytes.substr(0, sizeof(FileHeader)), std::string("SHOALREC\2\0\0\0\x60\0\0\0", 16));
    EXPECT_EQ(bytes.size() % sizeof(Event), sizeof(FileHeader));
    Calls calls;
    for (std::size_t at = sizeof(FileHeader); at + sizeof(Event) <= bytes.size(); at += sizeof(Event)) {
      Event event;
      std::memcpy(&event, &bytes[at], sizeof event);
      EXPECT_TRUE(is_whole(event));
      calls.push_back(event.id);
    }
    return calls;
  }

  TempFolder folder;
  std::string path = folder / "worker.events";
};

TEST_F(DrainTest, AppendsWhatIsNewAfterOneHeader) {
  Drain drain(memory, path);
  drain.run();
  EXPECT_FALSE(std::filesystem::exists(path));
  record(2);
  drain.run();
  record(1);
  drain.run();
  EXPECT_EQ(calls_in(path), (Calls{0, 1, 2}));
}

TEST_F(DrainTest, KeepsTheLatestTwoFiles) {
  Drain drain(memory, path, sizeof(FileHeader) + (2 * sizeof(Event)));
  for (int round = 0; round < 7; ++round) {
    record(1);
    drain.run();
  }
  EXPECT_EQ(calls_in(path + ".old"), (Calls{4, 5}));
  EXPECT_EQ(calls_in(path), (Calls{6}));
}

TEST_F(DrainTest, ReportsTroubleOnceAndDoesNotThrow) {
  Drain drain(memory, folder / "absent/worker.events");
  const auto round = [&] {
    record(1);
    drain.run();
    sys::flush_stdio();
  };
  EXPECT_TRUE(has(stderr_of(round), "absent/worker.events"));
  EXPECT_EQ(stderr_of(round), "");
}

}  // namespace
}  // namespace shoal::test
