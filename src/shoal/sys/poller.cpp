#include "shoal/sys/poller.h"

#include <algorithm>
#include <climits>
#include <span>

#include "shoal/sys/fd.h"

namespace shoal::sys {
namespace {

void poll_until(std::span<pollfd> watched, Time deadline) {
  int timeout = deadline == kNever ? -1 : 0;
  if (deadline != kNever && deadline != Time::min()) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    timeout = static_cast<int>(std::clamp<long>(left, 0, INT_MAX));
  }
  if (::poll(watched.data(), watched.size(), timeout) < 0 && errno != EINTR) throw_errno("wait for events");
}

}  // namespace

void Poller::wait(Time deadline) {
  ready_.swap(watched_);
  watched_.clear();
  poll_until(ready_, marked_.empty() ? deadline : Time::min());
  std::ranges::sort(marked_);
  for (pollfd& one : ready_) {
    if (std::ranges::binary_search(marked_, one.fd)) one.revents |= POLLIN;
  }
  marked_.clear();
  std::erase_if(ready_, [](const pollfd& one) { return one.revents == 0; });
  std::ranges::sort(ready_, {}, &pollfd::fd);
}

short Poller::events_of(int fd) const {
  const auto found = std::ranges::lower_bound(ready_, fd, {}, &pollfd::fd);
  return found != ready_.end() && found->fd == fd ? found->revents : short{0};
}

bool wait_for(int fd, short events, Time deadline) {
  pollfd watched{.fd = fd, .events = events, .revents = 0};
  poll_until({&watched, 1}, deadline);
  return watched.revents != 0;
}

}  // namespace shoal::sys
