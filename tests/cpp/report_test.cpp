#include "shoal/sys/report.h"

#include <unistd.h>

#include <array>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "support.h"

namespace shoal::sys {
namespace {

// Stderr is a pipe that nobody reads until read() is called.
struct ReportTest : testing::Test {
  ReportTest() {
    std::array<int, 2> ends{};
    check(::pipe(ends.data()), "make a pipe");
    reader = Fd(ends[0]);
    ::dup2(Fd(ends[1]).get(), STDERR_FILENO);
  }
  ~ReportTest() override { ::dup2(saved.get(), STDERR_FILENO); }

  [[nodiscard]] std::string read(std::size_t size) const {
    std::string text(size, '\0');
    for (std::size_t done = 0; done < size;)
      done += static_cast<std::size_t>(check(::read(reader.get(), &text[done], size - done), "read"));
    flush_stdio();
    return text;
  }

  Fd saved = duplicate(STDERR_FILENO);
  Fd reader;
};

TEST_F(ReportTest, LinesThatAFullPipeCannotTakeFollowInOrder) {
  std::string expected;
  for (int line = 0; line < 20'000; ++line) {
    report(concat("line ", line));
    expected += concat("shoal: line ", line, "\n");
  }
  EXPECT_TRUE(read(expected.size()) == expected);
}

TEST_F(ReportTest, TheAgentsBufferIsBoundedAndItsFlushGivesUp) {
  keep_stdio_writer();
  const std::string text(2 * limits::kUnshownBytes, 'x');
  EXPECT_TRUE(buffer_stdio(STDERR_FILENO, text));
  EXPECT_FALSE(buffer_stdio(STDERR_FILENO, "dropped"));
  flush_stdio(Clock::now() + std::chrono::milliseconds(1));
  EXPECT_TRUE(read(text.size()) == text);
  EXPECT_TRUE(buffer_stdio(STDERR_FILENO, "kept"));
  EXPECT_EQ(read(4), "kept");
}

}  // namespace
}  // namespace shoal::sys
