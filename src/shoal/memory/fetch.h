#pragma once

#include <future>
#include <string>

#include "shoal/base/clock.h"
#include "shoal/memory/blob.h"

namespace shoal::memory {

// How the trouble begins when it is with the host that has the blob.
inline constexpr std::string_view kOnLostHost = "a value on host ";

// Brings parts of a blob to this host.
class Fetch {
 public:
  Fetch(const Blob& blob, Ranges ranges);
  explicit Fetch(const Blob& blob) : Fetch(blob, {{.size = blob.size()}}) {}
  // See Lease::fetch_start().
  static Fetch start_of(const Blob& blob);

  // False at the deadline. Throws an Error if they cannot be had.
  bool wait(Time deadline) const;

 private:
  Fetch() = default;
  Fetched expect();

  std::shared_future<std::string> trouble_;
};

}  // namespace shoal::memory
