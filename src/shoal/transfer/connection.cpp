#include "shoal/transfer/connection.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <system_error>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/sys/socket.h"

namespace shoal::transfer {

Connection::Connection(sys::Fd socket, std::string address, Duration lost_after)
    : socket_(std::move(socket)), address_(std::move(address)), lost_after_(lost_after) {
  sys::keep_probing(socket_, lost_after);
}

void Connection::send(const Message& message, const std::byte* body) {
  unsent_.push_back({.message = message, .body = body});
}

void Connection::flush() {
  std::vector<iovec> parts;
  std::size_t skipped = sent_of_first_;
  const auto add = [&](const void* data, std::size_t size) {
    const std::size_t skip = std::min(skipped, size);
    skipped -= skip;
    if (skip < size) parts.push_back({const_cast<char*>(static_cast<const char*>(data)) + skip, size - skip});
  };
  for (auto one = unsent_.begin(); one != unsent_.end() && parts.size() + 2 <= IOV_MAX; ++one) {
    add(&one->message, sizeof(Message));
    add(one->body, one->message.bytes);
  }
  msghdr header{};
  header.msg_iov = parts.data();
  header.msg_iovlen = parts.size();
  const ssize_t sent = ::sendmsg(fd(), &header, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0 && errno != EAGAIN) throw_broken(errno);
  sent_of_first_ += static_cast<std::size_t>(std::max<ssize_t>(sent, 0));
  while (has_unsent() && sent_of_first_ >= sizeof(Message) + unsent_.front().message.bytes) {
    sent_of_first_ -= sizeof(Message) + unsent_.front().message.bytes;
    unsent_.pop_front();
  }
}

Connection::Got Connection::receive(std::size_t& budget) {
  while (true) {
    if (is_in_body_ && body_read_ == message_.bytes) {
      is_in_body_ = false;
      return Got::kBody;
    }
    if (!is_in_body_ && next_read_ == sizeof next_) {
      message_ = next_;
      is_in_body_ = true;
      body_read_ = next_read_ = 0;
      place_ = nullptr;
      return Got::kHead;
    }
    const std::size_t read = budget > 0 ? read_more() : 0;
    if (read == 0) return Got::kNothing;
    budget -= std::min(budget, read);
  }
}

// The next head comes in the same call as the end of this body.
std::size_t Connection::read_more() {
  std::array<std::byte, 16 * limits::kKiB> dropped;  // NOLINT(cppcoreguidelines-init-variables): never read
  const std::size_t left = message_.bytes - body_read_;
  const iovec body = place_ != nullptr ? iovec{place_ + body_read_, left}
                                       : iovec{dropped.data(), std::min(left, dropped.size())};
  std::array parts{body, iovec{reinterpret_cast<char*>(&next_) + next_read_, sizeof next_ - next_read_}};
  msghdr header{};
  header.msg_iov = parts.data();
  header.msg_iovlen = body.iov_len == left ? 2 : 1;
  const ssize_t result = ::recvmsg(fd(), &header, MSG_DONTWAIT);
  if (result < 0 && errno == EAGAIN) return 0;
  if (result <= 0) throw_broken(result < 0 ? errno : ECONNRESET);
  const auto read = static_cast<std::size_t>(result);
  body_read_ += std::min(read, left);
  next_read_ += read - std::min(read, left);
  return read;
}

void Connection::check_for_silence() const {
  if (const Duration silence = sys::silence_of(socket_); silence >= lost_after_) {
    throw Error(concat("no answer from ", address_, " for ", whole_seconds(silence),
                       " s. Its host is lost, or a firewall is in the way"));
  }
}

void Connection::reset() {
  const linger at_once{.l_onoff = 1, .l_linger = 0};
  ::setsockopt(fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  close();
}

void Connection::close() {
  socket_ = {};
  unsent_.clear();
}

void Connection::throw_broken(int code) const {
  if (code == ECONNRESET || code == EPIPE)
    throw Error(concat("its process at ", address_, " ended, or closed its end"));
  throw Error(concat("the connection to ", address_, " broke: ", std::generic_category().message(code)));
}

}  // namespace shoal::transfer
