#include "shoal/memory/fetch.h"

#include <algorithm>

#include "shoal/base/error.h"

namespace shoal::memory {

Fetch::Fetch(const Blob& blob, Ranges ranges) {
  const auto outcome = std::make_shared<std::promise<std::string>>();
  trouble_ = outcome->get_future();
  if (blob.is_here()) {
    outcome->set_value("");
  } else {
    blob.lease()->fetch(std::move(ranges), [outcome](const std::string& text) { outcome->set_value(text); });
  }
}

bool Fetch::wait(Time deadline) const {
  const Time now = Clock::now();
  if (trouble_.wait_until(std::clamp(deadline, now, now + std::chrono::hours(1))) !=
      std::future_status::ready)
    return false;
  if (trouble_.get().starts_with(kOnLostHost)) throw HostLost(trouble_.get());
  if (!trouble_.get().empty()) throw Error(trouble_.get());
  return true;
}

}  // namespace shoal::memory
