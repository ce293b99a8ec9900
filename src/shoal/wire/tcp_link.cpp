#include "shoal/wire/tcp_link.h"

#include <sys/socket.h>

#include <array>

#include "shoal/base/limits.h"

namespace shoal::wire {

std::size_t TcpLink::write(std::string_view bytes, Urgency /*urgency*/) {
  const auto send = [this, &bytes] {
    const ssize_t sent =
        sys::retry([&] { return ::send(fd(), bytes.data(), bytes.size(), MSG_DONTWAIT | MSG_NOSIGNAL); });
    // What a broken connection cannot take is dropped, and the reader learns of the break.
    bytes.remove_prefix(sent >= 0 ? static_cast<std::size_t>(sent) : (errno == EAGAIN ? 0 : bytes.size()));
  };
  const std::size_t size = bytes.size();
  send();
  if (!bytes.empty()) {
    note_backed_up();
    send();  // room may have come, and been seen, before that note
  }
  return size - bytes.size();
}

bool TcpLink::read_into(std::string& buffer) {
  std::array<char, 16 * limits::kKiB>
      chunk;  // NOLINT(cppcoreguidelines-pro-type-member-init): recv() fills it
  const ssize_t size = sys::retry([&] { return ::recv(fd(), chunk.data(), chunk.size(), MSG_DONTWAIT); });
  if (size > 0) buffer.append(chunk.data(), static_cast<std::size_t>(size));
  has_ended_ = has_ended_ || size == 0 || (size < 0 && errno != EAGAIN);
  return size > 0;
}

void TcpLink::close() {
  FramedLink::close();
  ::shutdown(fd(), SHUT_WR);
}

}  // namespace shoal::wire
