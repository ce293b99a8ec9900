#include "shoal/memory/fetch.h"

#include <algorithm>

#include "shoal/base/error.h"

namespace shoal::memory {

Fetch::Fetch(const Blob& blob, Ranges ranges) {
  if (!blob.is_here()) blob.lease()->fetch(std::move(ranges), expect());
}

Fetch Fetch::start_of(const Blob& blob) {
  Fetch fetch;
  if (!blob.is_here()) blob.lease()->fetch_start(fetch.expect());
  return fetch;
}

Fetched Fetch::expect() {
  const auto outcome = std::make_shared<std::promise<std::string>>();
  trouble_ = outcome->get_future();
  return [outcome](const std::string& text) { outcome->set_value(text); };
}

bool Fetch::wait(Time deadline) const {
  if (!trouble_.valid()) return true;
  const Time now = Clock::now();
  if (trouble_.wait_until(std::clamp(deadline, now, now + std::chrono::hours(1))) !=
      std::future_status::ready)
    return false;
  if (trouble_.get().starts_with(kOnLostHost)) throw HostLost(trouble_.get());
  if (!trouble_.get().empty()) throw Error(trouble_.get());
  return true;
}

}  // namespace shoal::memory
