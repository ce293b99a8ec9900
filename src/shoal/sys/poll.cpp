#include "shoal/sys/poll.h"

#include <pthread.h>

#include <algorithm>
#include <climits>
#include <csignal>
#include <system_error>

#include "shoal/sys/fd.h"

namespace shoal::sys {

void poll_until(std::span<pollfd> watched, Time deadline) {
  int timeout = -1;
  if (deadline != kNever) {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    timeout = static_cast<int>(std::clamp<long>(left, 0, INT_MAX));
  }
  if (::poll(watched.data(), watched.size(), timeout) < 0 && errno != EINTR) throw_errno("wait for events");
}

std::thread start_thread(const char* name, std::function<void()> body) {
  sigset_t all;
  sigset_t before;
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  std::thread thread;
  int failure = 0;
  try {
    thread = std::thread(std::move(body));
    ::pthread_setname_np(thread.native_handle(), name);
  } catch (const std::system_error& error) {
    failure = error.code().value();
  }
  ::pthread_sigmask(SIG_SETMASK, &before, nullptr);
  if (failure != 0) {
    errno = failure;
    throw_errno("start a thread");
  }
  return thread;
}

}  // namespace shoal::sys
