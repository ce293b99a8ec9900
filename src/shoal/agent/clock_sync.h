#pragma once

#include <optional>

#include "shoal/base/clock.h"

namespace shoal::agent {

// Measures how far another host's clock is ahead of this one's, by asking it the time. An answer is wrong by
// half its round trip at most, so a slow one is used only once the clocks may have drifted by as much.
class ClockSync {
 public:
  // True if a question is due, which is then taken to be on its way.
  bool begin_asking(Time now);
  // Its answer will never come.
  void forget_question() { asked_at_.reset(); }
  void hear(Duration theirs, Time now);
  // Null until the first few answers have come.
  [[nodiscard]] std::optional<Duration> offset() const;

 private:
  std::optional<Time> asked_at_;
  Time next_question_{};
  int answers_ = 0;
  Duration offset_{};
  Duration error_{};
  Time measured_at_{};
};

}  // namespace shoal::agent
