#include "shoal/sys/report.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <climits>
#include <condition_variable>
#include <deque>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/fd.h"
#include "shoal/sys/thread.h"

namespace shoal::sys {
namespace {

struct StdioBuffer {
  void add(int fd, std::string_view text) {
    // A pipe takes this much in one piece, so another process's lines cannot land inside one of these.
    if (pieces.empty() || pieces.back().first != fd || pieces.back().second.size() + text.size() > PIPE_BUF)
      pieces.emplace_back(fd, "");
    pieces.back().second += text;
    bytes += text.size();
    changed.notify_all();
  }

  void start_writer() {
    const auto run = [this] {
      std::unique_lock lock(mutex);
      for (drain(lock); keeps_writer; drain(lock)) changed.wait(lock);
      has_writer = false;
    };
    if (!has_writer) start_thread("shoal-console", run).detach();
    has_writer = true;
  }

  void drain(std::unique_lock<std::mutex>& lock) {
    while (!pieces.empty()) {
      const auto [fd, text] = std::move(pieces.front());
      pieces.pop_front();
      lock.unlock();
      write_all(fd, text);
      lock.lock();
      bytes -= text.size();
      changed.notify_all();
    }
  }

  std::mutex mutex;  // over the rest
  std::condition_variable changed;
  std::deque<std::pair<int, std::string>> pieces;
  std::size_t bytes = 0;  // with those that are being written
  bool has_writer = false;
  bool keeps_writer = false;
};

// Never destroyed, since its thread may outlive main(). A fork starts with an empty one.
std::pair<StdioBuffer&, std::unique_lock<std::mutex>> locked_buffer() {
  static StdioBuffer* current = [] {
    ::pthread_atfork(nullptr, nullptr, [] { current = new StdioBuffer; });
    return new StdioBuffer;
  }();
  return {*current, std::unique_lock(current->mutex)};
}

// A pipe that polls as writable takes PIPE_BUF bytes without blocking.
void write_what_fits(std::string& text) {
  for (pollfd room{.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0};
       !text.empty() && ::poll(&room, 1, 0) > 0;) {
    const std::size_t size = std::min<std::size_t>(PIPE_BUF, text.size());
    const ssize_t written = retry([&] { return ::write(STDERR_FILENO, text.data(), size); });
    text.erase(0, written < 0 ? text.size() : static_cast<std::size_t>(written));
  }
}

}  // namespace

void report(std::string_view line) {
  std::string text = concat("shoal: ", printable(line), "\n");
  const auto [buffer, lock] = locked_buffer();
  if (buffer.bytes == 0) write_what_fits(text);
  if (text.empty() || buffer.bytes > limits::kUnprintedBytes) return;
  buffer.add(STDERR_FILENO, text);
  try {
    buffer.start_writer();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next report, or the flush, tries again
  }
}

void keep_stdio_writer() {
  const auto [buffer, lock] = locked_buffer();
  buffer.keeps_writer = true;
  buffer.start_writer();
}

bool buffer_stdio(int fd, std::string_view text) {
  const auto [buffer, lock] = locked_buffer();
  if (buffer.bytes > limits::kUnshownBytes) return false;
  buffer.add(fd, text);
  return true;
}

void flush_stdio(Time deadline) {
  auto [buffer, lock] = locked_buffer();
  if (!buffer.has_writer) buffer.drain(lock);
  while (buffer.bytes > 0 && Clock::now() < deadline) buffer.changed.wait_until(lock, deadline);
}

}  // namespace shoal::sys
