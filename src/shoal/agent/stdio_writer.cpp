#include "shoal/agent/stdio_writer.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <condition_variable>
#include <deque>
#include <mutex>

#include "shoal/base/limits.h"
#include "shoal/sys/fd.h"
#include "shoal/sys/poller.h"
#include "shoal/sys/thread.h"

namespace shoal::agent {
namespace {

void write_all(int fd, std::string_view text) {
  while (!text.empty()) {
    const ssize_t written = sys::retry([&] { return ::write(fd, text.data(), text.size()); });
    if (written >= 0) {
      text.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {  // some other program has made the terminal non-blocking
      sys::wait_for(fd, POLLOUT, kNever);
    } else {
      return;
    }
  }
}

}  // namespace

struct StdioWriter::Shared {
  void run() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return closing || !pieces.empty(); });
      if (pieces.empty()) return;
      const auto [fd, text] = std::move(pieces.front());
      pieces.pop_front();
      lock.unlock();
      write_all(fd, text);
      lock.lock();
      bytes -= text.size();
      changed.notify_all();
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::deque<std::pair<int, std::string>> pieces;
  std::size_t bytes = 0;
  bool closing = false;
};

StdioWriter::StdioWriter()
    : shared_(std::make_shared<Shared>()),
      writer_(sys::start_thread("shoal-console", [shared = shared_] { shared->run(); })) {}

StdioWriter::~StdioWriter() {
  std::unique_lock lock(shared_->mutex);
  shared_->closing = true;
  shared_->changed.notify_all();
  const bool written =
      shared_->changed.wait_for(lock, limits::kLastOutput, [this] { return shared_->bytes == 0; });
  lock.unlock();
  if (written) {
    writer_.join();
  } else {
    writer_.detach();
  }
}

bool StdioWriter::write(int fd, std::string_view text) {
  const std::scoped_lock lock(shared_->mutex);
  if (shared_->bytes > limits::kUnshownBytes) return false;
  auto& pieces = shared_->pieces;
  // A pipe takes this much in one piece, so the driver's own lines cannot land inside one of these.
  if (pieces.empty() || pieces.back().first != fd || pieces.back().second.size() + text.size() > PIPE_BUF)
    pieces.emplace_back(fd, "");
  pieces.back().second += text;
  shared_->bytes += text.size();
  shared_->changed.notify_all();
  return true;
}

}  // namespace shoal::agent
