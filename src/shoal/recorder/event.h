#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "shoal/base/clock.h"

namespace shoal::recorder {

enum class Kind : std::uint8_t {
  kCall = 1,
  kConstructor,
  kStream,
  kPush,
  kSpan,  // the user's own
  kSend,  // a caller packs the arguments
  kWait,  // a caller's main thread waits for a result
  kGap,   // events were overwritten before they were drained
};

enum class Outcome : std::uint8_t {
  kOpen = 1,  // never on disk
  kReturned,
  kRaised,
  kPaused,  // a stream has made all the items that were asked for
};

// What time is spent on.
struct Topic {
  std::uint32_t guest = 0;  // which of a worker's actors
  Kind kind{};
  std::array<char, 43> letters{};  // cut to fit, padded with zeros

  static Topic of(Kind kind, std::string_view name, std::uint32_t guest = 0) {
    Topic topic{.guest = guest, .kind = kind};
    std::size_t size = std::min(name.size(), topic.letters.size());
    while (size > 0 && size < name.size() && (name[size] & 0xc0) == 0x80) --size;  // not inside a character
    name.copy(topic.letters.data(), size);
    return topic;
  }
  [[nodiscard]] std::string_view name() const {
    return {letters.data(), ::strnlen(letters.data(), letters.size())};
  }
  bool operator==(const Topic&) const = default;
};

// Calls' ids never have this bit.
inline constexpr std::uint64_t kSpanBit = std::uint64_t{1} << 63;

// A stretch of a process's time. This is also the format on disk.
struct Event {
  Duration start{};  // on the run's clock
  Duration length{};
  std::uint64_t id = 0;
  std::uint64_t parent = 0;
  Seconds queued{};     // before the start
  Seconds unpacking{};  // part of the length
  Seconds packing{};    // as well
  Outcome outcome = Outcome::kOpen;
  std::array<char, 3> padding{};
  Topic topic{};
};
static_assert(sizeof(Event) == 96);

// All the events of one topic, however many the ring has lost.
struct Total {
  Topic topic{};
  std::uint64_t calls = 0;
  std::uint64_t raised = 0;
  double queued = 0;  // seconds, of which a long queue soon sums up more than nanoseconds could hold
  double moving = 0;
  double running = 0;
  double longest = 0;
  double busy = 0;      // its part of the time in which its actor had any call open
  Duration last_end{};  // on the run's clock

  void add(const Event& event, Duration busy_for);
};

}  // namespace shoal::recorder
