#pragma once

#include <array>
#include <deque>
#include <functional>
#include <string>
#include <string_view>

#include "shoal/agent/console.h"
#include "shoal/sys/fd.h"
#include "shoal/sys/process.h"
#include "shoal/sys/rolling_file.h"

namespace shoal::agent {

// Makes lines of a stream of bytes. Text after a carriage return replaces the line, as a progress bar means
// it to.
class LineSplitter {
 public:
  using Emit = std::function<void(std::string_view line)>;

  void feed(std::string_view bytes, const Emit& emit);
  // Emits the unfinished line, if there is one.
  void finish(const Emit& emit);
  [[nodiscard]] const std::string& unfinished() const { return line_; }

 private:
  std::string line_;
  bool returned_ = false;
};

// A worker's stdout and stderr, from its pipes to its log file and the console.
class Output {
 public:
  Output(const std::string& mesh, std::uint32_t rank, std::string log_path, Console& console);

  // The pipes' other ends, until close_far_ends().
  [[nodiscard]] sys::StdFds far_ends() const { return {pipes_[0].far_end.get(), pipes_[1].far_end.get()}; }
  void close_far_ends();

  // Negative once every writer has closed it, which a worker's children may do long after the worker.
  [[nodiscard]] int fd(std::size_t stream) const { return pipes_.at(stream).near_end.get(); }
  [[nodiscard]] bool is_closed() const { return fd(0) < 0 && fd(1) < 0; }
  // Reads once, so that a flood from one worker leaves time for the rest. False if there was nothing.
  bool read(std::size_t stream, Time now);
  // Takes all that a dead worker wrote.
  void drain(Time now);

  [[nodiscard]] const std::deque<std::string>& last_errors() const { return last_errors_; }
  [[nodiscard]] Time last_error_time() const { return last_error_time_; }

 private:
  struct Pipe {
    LineSource source;
    sys::Fd near_end{};
    sys::Fd far_end{};
    LineSplitter lines{};
  };

  void take(Pipe& pipe, std::string_view bytes, bool is_end, Time now);

  std::array<Pipe, 2> pipes_;
  sys::RollingFile log_;
  Console* console_;
  std::deque<std::string> last_errors_;
  Time last_error_time_;
};

}  // namespace shoal::agent
