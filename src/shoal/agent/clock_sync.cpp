#include "shoal/agent/clock_sync.h"

#include <algorithm>

#include "shoal/base/limits.h"

namespace shoal::agent {

bool ClockSync::begin_asking(Time now) {
  if (asked_at_ || now < next_question_) return false;
  asked_at_ = now;
  return true;
}

void ClockSync::hear(Duration theirs, Time now) {
  if (!asked_at_) return;
  const Duration error = (now - *asked_at_) / 2;
  asked_at_.reset();
  if (answers_ == 0 || error <= error_ + (now - measured_at_) / limits::kClockDrift) {
    offset_ = theirs - (now - error).time_since_epoch();
    error_ = error;
    measured_at_ = now;
  }
  answers_ = std::min(answers_ + 1, limits::kFirstClockChecks);
  if (offset()) next_question_ = now + limits::kClockCheck;
}

std::optional<Duration> ClockSync::offset() const {
  return answers_ == limits::kFirstClockChecks ? std::optional(offset_) : std::nullopt;
}

}  // namespace shoal::agent
