#include "shoal/wire/tcp_link.h"

#include <sys/socket.h>

#include <array>

namespace shoal::wire {

std::size_t TcpLink::write(std::string_view bytes, Urgency /*urgency*/) {
  const auto send = [this, &bytes] {
    std::array parts{sys::part(bytes.data(), bytes.size())};
    const sys::Stream::Result sent = stream_.send(parts);
    // What a broken connection cannot take is dropped, and the reader learns of the break.
    bytes.remove_prefix(sent.failed ? bytes.size() : sent.bytes);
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
  const sys::Stream::Result read = stream_.receive(buffer);
  has_ended_ = has_ended_ || read.failed;
  return read.bytes > 0;
}

void TcpLink::close() {
  FramedLink::close();
  ::shutdown(fd(), SHUT_WR);
}

}  // namespace shoal::wire
