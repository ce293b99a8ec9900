#include "shoal/recorder/recorder.h"

#include <atomic>
#include <thread>

#include "shoal/recorder/drain.h"
#include "shoal/sys/console.h"
#include "support.h"

namespace shoal::test {
namespace {

using recorder::Drain;
using recorder::Event;
using recorder::FileHeader;
using recorder::Happening;
using recorder::Recorder;
using Calls = std::vector<std::uint64_t>;

struct RecorderTest : testing::Test {
  // Every field follows from the event's number, so that a torn event shows.
  void record(std::uint64_t count) {
    for (const std::uint64_t end = recorded + count; recorded < end; ++recorded) {
      writer.record(Happening::kStarted, recorded, ~recorded, std::to_string(recorded));
    }
  }

  static bool is_whole(const Event& event) {
    return event.parent == ~event.call && event.sequence == event.call &&
           event.method.data() == std::to_string(event.call);
  }

  sys::Fd memory = Recorder::create_memory();
  Recorder writer{memory};
  Recorder reader{memory};
  std::uint64_t recorded = 0;
};

TEST_F(RecorderTest, GivesEachEventOnceAndCutsLongNames) {
  writer.record(Happening::kRaised, 7, 3, std::string(100, 'm'));
  const std::vector<Event> events = reader.read_new();
  ASSERT_EQ(events.size(), 1U);
  const Event& event = events[0];
  EXPECT_EQ(event.what, Happening::kRaised);
  EXPECT_EQ(event.call, 7U);
  EXPECT_EQ(event.parent, 3U);
  EXPECT_EQ(std::string(event.method.begin(), event.method.end()), std::string(event.method.size(), 'm'));
  EXPECT_TRUE(reader.read_new().empty());
}

TEST_F(RecorderTest, KeepsTheLatestEventsWhenItWrapsAround) {
  record((3 * limits::kRecorderEvents) + 5);
  const std::vector<Event> events = reader.read_new();
  // The oldest slot is the next to be written, so a reader cannot trust it.
  ASSERT_EQ(events.size(), limits::kRecorderEvents - 1);
  std::uint64_t expected = recorded - events.size();
  for (const Event& event : events) {
    ASSERT_TRUE(is_whole(event));
    ASSERT_EQ(event.call, expected++);
  }
}

TEST_F(RecorderTest, AConcurrentReaderSeesWholeEventsInOrder) {
  constexpr std::uint64_t kEvents = 50 * limits::kRecorderEvents;
  const std::jthread writing([this] { record(kEvents); });
  // Through the writer's mapping, since TSan tells memory apart by address.
  for (std::uint64_t next = 0; next < kEvents; std::this_thread::yield()) {
    for (const Event& event : writer.read_new()) {
      ASSERT_TRUE(is_whole(event));
      ASSERT_GE(event.call, next);
      next = event.call + 1;
    }
  }
}

struct DrainTest : RecorderTest {
  static Calls calls_in(const std::string& file) {
    const std::string bytes = sys::read_file(file).value();
    EXPECT_EQ(bytes.substr(0, sizeof(FileHeader)), std::string("SHOALREC\1\0\0\0\x40\0\0\0", 16));
    EXPECT_EQ(bytes.size() % sizeof(Event), sizeof(FileHeader));
    Calls calls;
    for (std::size_t at = sizeof(FileHeader); at + sizeof(Event) <= bytes.size(); at += sizeof(Event)) {
      Event event;
      std::memcpy(&event, &bytes[at], sizeof event);
      EXPECT_TRUE(is_whole(event));
      calls.push_back(event.call);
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
  Drain drain(memory, path, 2 * sizeof(Event));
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
    sys::flush_reports();
  };
  EXPECT_TRUE(has(stderr_of(round), "absent/worker.events"));
  EXPECT_EQ(stderr_of(round), "");
}

}  // namespace
}  // namespace shoal::test
