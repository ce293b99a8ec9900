#pragma once

#include <poll.h>
#include <sys/socket.h>

#include <string_view>

#include "../loopback.h"

namespace shoal::fuzz {

// Few enough for any socket or ring to take at once.
inline constexpr std::size_t kMostBytes = 32 * limits::kKiB;

// In pieces of growing sizes, so that a parser meets every kind of boundary.
template <class Take>
void in_pieces(std::string_view input, const Take& take) {
  input = input.substr(0, kMostBytes);
  for (std::size_t size = 1 + (input.size() % 23); !input.empty(); size *= 2) {
    take(input.substr(0, size));
    input.remove_prefix(std::min(size, input.size()));
  }
}

// The other end may have hung up already.
inline void send_to(const sys::Fd& socket, std::string_view bytes) {
  ::send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
}

// They leave nothing in TIME_WAIT, which would soon use up the ports.
inline std::pair<sys::Fd, sys::Fd> brief_tcp_pair() {
  auto ends = test::tcp_pair();
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  for (const int end : {ends.first.get(), ends.second.get()})
    ::setsockopt(end, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  return ends;
}

}  // namespace shoal::fuzz
