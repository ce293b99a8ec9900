#pragma once

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <utility>

#include "shoal/base/limits.h"
#include "shoal/sys/fd.h"

namespace shoal::test {

// With small buffers, so that frames back up.
inline std::pair<sys::Fd, sys::Fd> tcp_pair() {
  const auto open = [] {
    sys::Fd socket(sys::check(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), "open a socket"));
    const int bytes = 128 * limits::kKiB;
    for (const int buffer : {SO_SNDBUF, SO_RCVBUF})
      ::setsockopt(socket.get(), SOL_SOCKET, buffer, &bytes, sizeof bytes);
    const int on = 1;
    ::setsockopt(socket.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    return socket;
  };
  const sys::Fd listener = open();
  sys::Fd caller = open();
  sockaddr_in place{};
  place.sin_family = AF_INET;
  place.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  auto* address = reinterpret_cast<sockaddr*>(&place);
  socklen_t size = sizeof place;
  sys::check(::bind(listener.get(), address, size), "bind");
  sys::check(::listen(listener.get(), 1), "listen");
  sys::check(::getsockname(listener.get(), address, &size), "learn the port");
  sys::check(::connect(caller.get(), address, size), "connect");
  return {std::move(caller),
          sys::Fd(sys::check(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC), "accept"))};
}

}  // namespace shoal::test
