#pragma once

#include <sys/uio.h>

#include <deque>
#include <span>
#include <string>

#include "shoal/base/clock.h"
#include "shoal/sys/link_key.h"

namespace shoal::sys {

// A connected socket's bytes, with no framing. It never blocks, and moves what the kernel takes or has at the
// moment. It keeps no state, so one thread may send while another receives.
class Stream {
 public:
  static constexpr std::size_t kMostFds = 16;

  struct Result {
    std::size_t bytes = 0;
    bool failed = false;  // rather than having to wait
    int error = 0;        // errno; zero if it failed at the end of the stream
  };

  Stream() = default;
  explicit Stream(Socket socket) : socket_(std::move(socket.fd)) {}

  // The parts count as one run of bytes, of which `done` have moved before, and not all. They are used up.
  // `fds` go with the first byte.
  [[nodiscard]] Result send(std::span<iovec> parts, std::size_t done = 0, std::span<const Fd> fds = {}) const;
  [[nodiscard]] Result receive(std::span<iovec> parts, std::size_t done = 0,
                               std::deque<Fd>* fds = nullptr) const;
  // Appends some of what has arrived.
  [[nodiscard]] Result receive(std::string& buffer, std::deque<Fd>* fds = nullptr) const;

  // Has the kernel probe a quiet TCP connection, and never give up by itself. Not TCP_USER_TIMEOUT, which
  // also ends a connection whose reader is only stopped.
  void keep_alive(Duration patience) const;
  // Replaces BBR, and no other congestion control, unless the path is long. BBR sends no faster than the rate
  // that it last saw, which is a poor guide on a connection that is mostly idle.
  void suit_bursts() const;
  // For how long the peer's kernel has ignored this one. Zero while it answers.
  [[nodiscard]] Duration silence() const;

  [[nodiscard]] int fd() const { return socket_.get(); }

 private:
  Fd socket_;
};

inline iovec part(const void* data, std::size_t size) { return {const_cast<void*>(data), size}; }

}  // namespace shoal::sys
