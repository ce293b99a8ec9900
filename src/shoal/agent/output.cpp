#include "shoal/agent/output.h"

#include <fcntl.h>
#include <unistd.h>

#include <utility>

#include "shoal/base/text.h"

namespace shoal::agent {
namespace {

constexpr std::size_t kReadBytes = 64 * limits::kKiB;

long unix_milliseconds() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::milliseconds>(since_epoch).count();
}

}  // namespace

void LineSplitter::feed(std::string_view bytes, const Emit& emit) {
  for (const char byte : bytes) {
    if (byte == '\n') {
      emit(line_);
      line_.clear();
    } else if (byte != '\r') {
      if (returned_) line_.clear();
      if (line_.size() >= limits::kLineBytes) finish(emit);
      line_ += byte;
    }
    returned_ = byte == '\r';
  }
}

void LineSplitter::finish(const Emit& emit) {
  if (!line_.empty()) emit(std::exchange(line_, {}));
}

Output::Output(const std::string& mesh, std::uint32_t rank, std::string log_path, Console& console)
    : pipes_{Pipe{.source = {.mesh = mesh, .rank = rank, .fd = STDOUT_FILENO}},
             Pipe{.source = {.mesh = mesh, .rank = rank, .fd = STDERR_FILENO}}},
      log_(std::move(log_path), limits::kLogFileBytes, "shoal-log 1\n"),
      console_(&console) {
  for (Pipe& pipe : pipes_) {
    std::array<int, 2> ends{};
    sys::check(::pipe2(ends.data(), O_CLOEXEC), "make a pipe");
    pipe.near_end = sys::Fd(ends[0]);
    pipe.far_end = sys::Fd(ends[1]);
    sys::check(::fcntl(ends[0], F_SETFL, O_NONBLOCK), "make a pipe");
  }
}

void Output::close_far_ends() {
  for (Pipe& pipe : pipes_) pipe.far_end = {};
}

bool Output::read(std::size_t stream, Time now) {
  Pipe& pipe = pipes_.at(stream);
  if (!pipe.near_end) return false;
  static std::array<char, kReadBytes> chunk;
  const ssize_t size = sys::retry([&] { return ::read(pipe.near_end.get(), chunk.data(), chunk.size()); });
  if (size < 0) return false;
  take(pipe, {chunk.data(), static_cast<std::size_t>(size)}, size == 0, now);
  if (size == 0) pipe.near_end = {};
  return size > 0;
}

void Output::drain(Time now) {
  // A pipe holds 1 MiB at most. More would be from a child that is still writing.
  for (std::size_t stream = 0; stream < pipes_.size(); ++stream) {
    for (std::size_t taken = 0; taken <= limits::kMiB && read(stream, now);) taken += kReadBytes;
    take(pipes_.at(stream), "", true, now);
  }
}

void Output::take(Pipe& pipe, std::string_view bytes, bool is_end, Time now) {
  const bool is_errors = pipe.source.fd == STDERR_FILENO;
  const std::string stamp = concat(unix_milliseconds(), is_errors ? " e " : " o ");
  std::string entries;
  const LineSplitter::Emit emit = [&](std::string_view line) {
    entries.append(stamp).append(line).push_back('\n');
    console_->line(pipe.source, line, now);
    if (!is_errors || line.empty()) return;
    last_errors_.emplace_back(line.substr(0, limits::kShownLineBytes));
    if (last_errors_.size() > limits::kKeptStderrLines) last_errors_.pop_front();
  };
  pipe.lines.feed(bytes, emit);
  if (is_end) pipe.lines.finish(emit);
  if (!pipe.lines.unfinished().empty()) console_->unfinished(pipe.source, pipe.lines.unfinished(), now);
  if (is_errors && !bytes.empty()) last_error_time_ = now;
  log_.append(entries);
}

}  // namespace shoal::agent
