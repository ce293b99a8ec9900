#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string_view>
#include <vector>

#include "shoal/base/limits.h"
#include "shoal/recorder/board.h"
#include "shoal/sys/mapping.h"

namespace shoal::recorder {

enum class Happening : std::uint8_t { kSubmitted = 1, kStarted, kReturned, kRaised, kDropped };

// This is also the format on disk.
struct Event {
  std::uint64_t nanoseconds = 0;  // on the host's monotonic clock
  std::uint64_t call = 0;
  std::uint64_t parent = 0;
  std::uint32_t sequence = 0;  // a gap means that events were overwritten before they were drained
  Happening what{};
  std::array<char, 35> method{};  // cut to fit, padded with zeros
};
static_assert(sizeof(Event) == 64);

// The latest events of one process, in memory that another process can hold and read, so that they survive
// SIGKILL. One thread at a time writes, and never waits for the reader.
class Recorder {
 public:
  static sys::Fd create_memory();
  // Where a process writes its stacks; see signals.h.
  static sys::Fd create_stack_file();
  explicit Recorder(const sys::Fd& memory);

  // Returns the event's time.
  Time record(Happening what, std::uint64_t call, std::uint64_t parent, std::string_view method);

  [[nodiscard]] Board& board() const { return memory_.as<Ring>().board; }
  // Grows whenever the process gets anywhere.
  [[nodiscard]] std::uint64_t progress() const {
    return memory_.as<Ring>().written.load(std::memory_order_relaxed) + board().activity.version();
  }

  // The events since this object last read, or as many of the latest as the ring still holds.
  std::vector<Event> read_new();

 private:
  // An event as words, which the reader may load while they are being overwritten.
  static constexpr std::size_t kWords = sizeof(Event) / sizeof(std::uint64_t);
  using Words = std::array<std::uint64_t, kWords>;

  struct Ring {
    std::atomic<std::uint64_t> written;
    Board board;
    alignas(sizeof(
        Event)) std::array<std::array<std::atomic<std::uint64_t>, kWords>, limits::kRecorderEvents> slots;
  };

  sys::Mapping memory_;
  std::uint64_t read_ = 0;
};

}  // namespace shoal::recorder
