// Workers' output, from bytes to what the console shows. The console is given its time, so nothing sleeps.
#include "shoal/agent/output.h"

#include <sys/resource.h>

#include <algorithm>
#include <csignal>

#include "shoal/base/json.h"
#include "shoal/base/text.h"
#include "support.h"

namespace shoal::agent {
namespace {

using Lines = std::vector<std::string>;

Lines lines_of(const Lines& chunks) {
  Lines lines;
  const LineSplitter::Emit keep = [&lines](std::string_view line) { lines.emplace_back(line); };
  LineSplitter splitter;
  for (const std::string& chunk : chunks) splitter.feed(chunk, keep);
  splitter.finish(keep);
  return lines;
}

TEST(LineSplitter, KeepsOnlyTheLastStateOfAProgressBar) {
  EXPECT_EQ(lines_of({"\r10%", "\r20", "%\r", "100%\r", "\nnext\r\n\nend"}),
            (Lines{"100%", "next", "", "end"}));
}

TEST(LineSplitter, BreaksAnEndlessLineAndLosesNothing) {
  const std::string full(limits::kLineBytes, 'a');
  EXPECT_TRUE(lines_of({full, full, "b\n"}) == (Lines{full, full, "b"}));
}

TEST(Printable, DropsTerminalSequencesAndSpellsOutWhatIsNotText) {
  EXPECT_EQ(printable("\x1b[31mred\x1b[0m\t\xc3\xa9\n"), "red\t\xc3\xa9\n");
  EXPECT_EQ(printable("\x1b]0;title\x07"), "\\x1b]0;title\\x07");
  EXPECT_EQ(printable("\xff\xc2\x9b\xed\xa0\x80\xe2\x82"), "\\xff\\xc2\\x9b\\xed\\xa0\\x80\\xe2\\x82");
}

TEST(Printable, LeavesNoControlCharacterInAnyBytes) {
  test::for_seeds(200, [](test::Random& random) {
    const std::string text = printable(random.bytes(200));
    EXPECT_EQ(printable(text), text);
    EXPECT_TRUE(
        std::ranges::none_of(text, [](unsigned char c) { return c < ' ' && c != '\n' && c != '\t'; }));
  });
}

TEST(RollingFile, GoesOnWithNoTornEntryOnceThereIsRoomAgain) {
  const test::TempFolder folder;
  sys::RollingFile file(folder / "log", 1000, "head;");
  rlimit usual{};
  ASSERT_EQ(::getrlimit(RLIMIT_FSIZE, &usual), 0);
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  const auto append_within = [&](rlim_t room, std::string_view bytes) {
    const rlimit limit{.rlim_cur = room, .rlim_max = usual.rlim_max};
    ::setrlimit(RLIMIT_FSIZE, &limit);
    file.append(bytes);
    ::setrlimit(RLIMIT_FSIZE, &usual);
  };
  append_within(3, "lost;");
  file.append("one;");
  append_within(11, "torn;");
  file.append("two;");
  std::ignore = std::signal(SIGXFSZ, handler);
  std::string text;
  std::ifstream(folder / "log") >> text;
  EXPECT_EQ(text, "head;one;two;");
}

TEST(Json, QuotesAnyText) {
  EXPECT_EQ(JsonObject().add("a", "\"\\\n\t\xff").add("b", std::vector{1, 2}).text(),
            R"({"a":"\"\\\n\t\\xff","b":[1,2]})");
}

struct ConsoleTest : testing::Test {
  void says(std::uint32_t rank, const std::string& text, const std::string& mesh = "mesh") {
    console.line({.mesh = mesh, .rank = rank}, text, now);
  }
  Lines take() { return std::exchange(shown, {}); }
  Lines take_later() {
    console.act(now += limits::kConsoleSummary);
    return take();
  }
  Console::Write writer() {
    return [this](int /*fd*/, std::string_view text) {
      if (!is_stalled) shown.emplace_back(text.substr(0, text.size() - 1));
      return !is_stalled;
    };
  }

  Time now = Clock::now();
  Lines shown;
  bool is_stalled = false;
  Console console{writer(), true};
};

TEST_F(ConsoleTest, ShowsALineAtOnceAndOtherRanksRepeatsLaterAsOne) {
  for (const std::uint32_t rank : {2U, 0U, 1U, 3U}) says(rank, "loaded");
  says(0, "loaded", "other");
  EXPECT_EQ(take(), (Lines{"mesh[2] | loaded", "other[0] | loaded"}));
  EXPECT_EQ(take_later(), Lines{"mesh[0-1,3] | loaded  (3 repeats)"});
  EXPECT_EQ(console.act(now), kNever);
}

TEST_F(ConsoleTest, KeepsATableWholeButFoldsALineThatFollowsItself) {
  for (const char* text : {"---", "a", "---", "b", "b", "b"}) says(0, text);
  EXPECT_EQ(take(), (Lines{"mesh[0] | ---", "mesh[0] | a", "mesh[0] | ---", "mesh[0] | b"}));
  EXPECT_EQ(take_later(), Lines{"mesh[0] | b  (2 repeats)"});
}

TEST_F(ConsoleTest, CountsWhatGoesOverOneMeshsRateAndStillShowsTheOthers) {
  const auto burst = static_cast<std::size_t>(limits::kConsoleBurst);
  for (std::size_t line = 0; line < burst + 5; ++line) says(1, concat(line));
  says(0, "calm", "other");
  EXPECT_EQ(shown.back(), "other[0] | calm");
  EXPECT_EQ(take().size(), burst + 1);
  EXPECT_EQ(take_later(), Lines{"shoal: 5 lines from mesh[1] came too fast to show. See `shoal logs`."});
  says(1, "again");
  EXPECT_EQ(take(), Lines{"mesh[1] | again"});
}

TEST_F(ConsoleTest, TellsOfLinesLostToAStalledTerminalOnceItReadsAgain) {
  is_stalled = true;
  says(0, "a");
  says(0, "b");
  EXPECT_EQ(take_later(), Lines{});
  is_stalled = false;
  EXPECT_TRUE(test::has(take_later().at(0), "2 lines from mesh[0]"));
}

TEST_F(ConsoleTest, ShowsAProgressBarNowAndThenAndNotAfterItsEnd) {
  for (const char* state : {"10%", "20%"}) console.unfinished({.mesh = "mesh"}, state, now);
  EXPECT_EQ(take_later(), Lines{"mesh[0] | 20%"});
  console.unfinished({.mesh = "mesh"}, "90%", now);
  says(0, "100%");
  EXPECT_EQ(take_later(), Lines{"mesh[0] | 100%"});
}

TEST_F(ConsoleTest, ShowsEveryLineIfToldNotToFold) {
  console = Console(writer(), false);
  for (int line = 0; line < 3000; ++line) says(0, "same");
  EXPECT_TRUE(take_later() == Lines(3000, "mesh[0] | same"));
}

}  // namespace
}  // namespace shoal::agent
