#include "shoal/sys/report.h"

#include <poll.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <mutex>
#include <string>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/fd.h"
#include "shoal/sys/thread.h"

namespace shoal::sys {
namespace {

class StderrBuffer {
 public:
  void add(std::string_view line) {
    const std::scoped_lock lock(mutex_);
    if (backlog_.size() > limits::kUnprintedBytes) return;
    backlog_ += concat("shoal: ", printable(line), "\n");
    if (has_writer_ || write_what_fits()) return;
    try {
      start_thread("shoal-console", [this] { write_all(); }).detach();
      has_writer_ = true;
    } catch (const Error&) {
      has_writer_ = false;  // the next report, or the flush, tries again
    }
  }

  void write_all() {
    std::unique_lock lock(mutex_);
    while (!write_what_fits()) {
      lock.unlock();
      is_writable(-1);
      lock.lock();
    }
    has_writer_ = false;
  }

 private:
  static bool is_writable(int timeout) {
    pollfd error{.fd = STDERR_FILENO, .events = POLLOUT, .revents = 0};
    return ::poll(&error, 1, timeout) > 0;
  }

  // A pipe that polls as writable takes PIPE_BUF bytes without blocking.
  bool write_what_fits() {
    std::size_t done = 0;
    while (done < backlog_.size() && is_writable(0)) {
      const std::size_t size = std::min<std::size_t>(PIPE_BUF, backlog_.size() - done);
      const ssize_t written = retry([&] { return ::write(STDERR_FILENO, &backlog_[done], size); });
      done = written < 0 ? backlog_.size() : done + static_cast<std::size_t>(written);
    }
    backlog_.erase(0, done);
    return backlog_.empty();
  }

  std::mutex mutex_;
  std::string backlog_;
  bool has_writer_ = false;
};

// Never destroyed, since its thread may outlive main(). A fork starts with an empty one.
StderrBuffer& buffer() {
  static StderrBuffer* current = [] {
    ::pthread_atfork(nullptr, nullptr, [] { current = new StderrBuffer; });
    return new StderrBuffer;
  }();
  return *current;
}

}  // namespace

void report(std::string_view line) { buffer().add(line); }

void flush_reports() { buffer().write_all(); }

}  // namespace shoal::sys
