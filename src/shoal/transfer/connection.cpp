#include "shoal/transfer/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <system_error>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::transfer {

Connection::Connection(sys::Fd socket, std::string address, Duration lost_after)
    : stream_(std::move(socket)), address_(std::move(address)), lost_after_(lost_after) {
  stream_.keep_alive(lost_after);
}

void Connection::send(const Message& message, const std::byte* body) {
  unsent_.push_back({.message = message, .body = body});
}

void Connection::flush() {
  if (!has_unsent()) return;
  std::vector<iovec> parts;
  for (auto one = unsent_.begin(); one != unsent_.end() && parts.size() < IOV_MAX; ++one)
    parts.insert(parts.end(),
                 {sys::part(&one->message, sizeof(Message)), sys::part(one->body, one->message.bytes)});
  sent_of_first_ += bytes_of(stream_.send(parts, sent_of_first_));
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
  const std::size_t read = bytes_of(stream_.receive(std::span(parts).first(body.iov_len == left ? 2 : 1)));
  body_read_ += std::min(read, left);
  next_read_ += read - std::min(read, left);
  return read;
}

void Connection::check_for_silence() const {
  if (const Duration silence = stream_.silence(); silence >= lost_after_) {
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
  stream_ = {};
  unsent_.clear();
}

std::size_t Connection::bytes_of(sys::Stream::Result moved) const {
  if (!moved.failed) return moved.bytes;
  if (moved.error == 0 || moved.error == ECONNRESET || moved.error == EPIPE)
    throw Error(concat("its process at ", address_, " ended, or closed its end"));
  throw Error(
      concat("the connection to ", address_, " broke: ", std::generic_category().message(moved.error)));
}

}  // namespace shoal::transfer
