#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <vector>

#include "shoal/base/limits.h"
#include "shoal/recorder/board.h"
#include "shoal/recorder/event.h"
#include "shoal/sys/mapping.h"

namespace shoal::recorder {

// The open and the latest events of one process, and the totals of all of them, in memory that another
// process can hold and read, so that they survive SIGKILL. One thread at a time writes, and never waits for
// the reader.
class Recorder {
 public:
  static sys::Fd create_memory();
  // Where a process writes its stacks; see signals.h.
  static sys::Fd create_stack_file();
  explicit Recorder(const sys::Fd& memory);

  // The run's clock is the monotonic clock of the driver's host.
  [[nodiscard]] Duration on_runs_clock(Time time) const {
    return time.time_since_epoch() + board().clock_offset.load(std::memory_order_relaxed);
  }
  // Shows an event as open, if there is room, until end() is given what this returns.
  std::size_t begin(const Event& event);
  void end(std::size_t shown, const Event& event, Duration busy_for = {});
  // One that has ended.
  void record(const Event& event, Duration busy_for = {});

  [[nodiscard]] Board& board() const { return memory_.as<Shared>().board; }
  // Grows whenever the process gets anywhere.
  [[nodiscard]] std::uint64_t progress() const {
    return memory_.as<Shared>().counted.load(std::memory_order_relaxed) + board().activity.version();
  }

  // The events since this object last read. A gap stands for those that the ring no longer holds.
  std::vector<Event> read_new();
  [[nodiscard]] std::vector<Total> totals() const;
  [[nodiscard]] std::vector<Event> open_events() const;

 private:
  // An event as words, which the reader may load while they are being overwritten.
  static constexpr std::size_t kWords = sizeof(Event) / sizeof(std::uint64_t);
  using Words = std::array<std::uint64_t, kWords>;

  struct Shared {
    std::atomic<std::uint64_t> written;
    std::atomic<std::uint64_t> counted;  // all but waits, which may just have timed out
    std::atomic<std::uint64_t> open_mask;
    Board board;
    std::array<Published<Event>, limits::kShownOpenEvents> open;
    std::array<Published<Total>, limits::kRecordedTopics> totals;
    std::array<std::array<std::atomic<std::uint64_t>, kWords>, limits::kRecorderEvents> slots;
  };

  void add_to_total(const Event& event, Duration busy_for);

  sys::Mapping memory_;
  std::vector<Total> totals_;  // the writer's
  std::uint64_t read_ = 0;
  std::uint64_t lost_ = 0;
  Duration read_until_{};
};

}  // namespace shoal::recorder
