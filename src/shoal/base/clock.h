#pragma once

#include <chrono>

namespace shoal {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

using Seconds = std::chrono::duration<float>;

inline constexpr Time kNever = Time::max();

inline double seconds_in(Duration span) { return std::chrono::duration<double>(span).count(); }

inline Duration duration_of(double seconds) {
  return std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

inline long whole_seconds(Duration span) {
  return std::chrono::duration_cast<std::chrono::seconds>(span).count();
}

}  // namespace shoal
