#pragma once

#include <algorithm>
#include <utility>

#include "shoal/base/clock.h"

namespace shoal::agent {

// A token bucket, which begins full.
class Allowance {
 public:
  explicit Allowance(double burst) : burst_(burst), left_(burst) {}

  // Whether one is left, with `rate` earned for each second since the last time.
  bool has_one(double rate, Time now) {
    left_ = std::min(burst_, left_ + (seconds_in(now - std::exchange(refilled_, now)) * rate));
    return left_ >= 1;
  }
  void spend() { left_ -= 1; }
  [[nodiscard]] Time refilled() const { return refilled_; }

 private:
  double burst_;
  double left_;
  Time refilled_;
};

}  // namespace shoal::agent
