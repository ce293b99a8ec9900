#pragma once

#include <sys/uio.h>

#include <deque>
#include <memory>
#include <span>
#include <string>

#include "shoal/base/clock.h"
#include "shoal/sys/poller.h"
#include "shoal/sys/tls_session.h"

namespace shoal::sys {

// A connected socket's bytes, with no framing. It never blocks, and moves what the kernel takes or has at the
// moment. With a key they pass through TLS. One thread may send while another receives.
class Stream {
 public:
  static constexpr std::size_t kMostFds = 16;

  using Result = Moved;

  Stream() = default;
  explicit Stream(Socket socket);

  // The parts count as one run of bytes, of which `done` have moved before, and not all. They are used up.
  // `fds` go with the first byte.
  [[nodiscard]] Result send(std::span<iovec> parts, std::size_t done = 0, std::span<const Fd> fds = {}) const;
  [[nodiscard]] Result receive(std::span<iovec> parts, std::size_t done = 0,
                               std::deque<Fd>* fds = nullptr) const;
  // Appends some of what has arrived.
  [[nodiscard]] Result receive(std::string& buffer, std::deque<Fd>* fds = nullptr) const;

  // TLS may keep the end of what send() took, and have read more than receive() gave. So an owner polls only
  // by way of watch(), calls flush() when woken, and does not close while has_unsent().
  void watch(Poller& poller, bool has_more_to_send) const;
  void flush() const;
  [[nodiscard]] bool has_unsent() const { return tls_ && tls_->has_unsent(); }
  // False until TLS has had its handshake, which goes on within any of these calls.
  [[nodiscard]] bool can_send() const { return !tls_ || tls_->is_established(); }
  // Why TLS has ended it. Empty otherwise.
  [[nodiscard]] std::string trouble() const { return tls_ ? tls_->trouble() : ""; }
  // That, or the error in words.
  [[nodiscard]] std::string explain(int error) const;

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
  std::unique_ptr<TlsSession> tls_;
};

inline iovec part(const void* data, std::size_t size) { return {const_cast<void*>(data), size}; }

}  // namespace shoal::sys
