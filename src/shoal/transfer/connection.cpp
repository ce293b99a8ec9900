#include "shoal/transfer/connection.h"

#include <sys/socket.h>

#include <algorithm>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::transfer {
namespace {

// Of one that came as bytes, whose flags cannot yet be read as bools.
bool is_sound(const Status& status) {
  const auto is_flag = [](const bool& flag) { return *reinterpret_cast<const unsigned char*>(&flag) <= 1; };
  return status.stage <= Stage::kFailed && is_flag(status.hears_upstream) && is_flag(status.has_started) &&
         is_flag(status.has_samples);
}

}  // namespace

Connection::Connection(std::string address, Duration lost_after)
    : address_(std::move(address)), lost_after_(lost_after) {}

void Connection::open(sys::Socket socket) {
  break_off("");
  stream_ = sys::Stream(std::move(socket));
  stream_.keep_alive(lost_after_);
  stream_.suit_bursts();
  const std::scoped_lock lock(mutex_);
  break_reason_.reset();
  is_open_ = true;
}

void Connection::break_off(std::string_view reason) {
  const linger at_once{.l_onoff = 1, .l_linger = 0};  // so that neither kernel keeps the port
  if (is_open_) ::setsockopt(fd(), SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
  close(reason);
}

void Connection::close(std::string_view reason) {
  stream_ = {};
  unsent_.clear();
  sent_of_first_ = body_read_ = next_read_ = 0;
  is_in_body_ = false;
  incoming_ = {};
  message_ = {};
  arriving_ = {};
  const std::scoped_lock lock(mutex_);
  break_reason_ = reason;
  is_open_ = false;
}

Status Connection::status(RoundId round) const {
  const std::scoped_lock lock(mutex_);
  const Status& status = heard_.at(round.number % 2).status;
  return break_reason_ && !status.has_ended() ? status.given_up(*break_reason_) : status;
}

std::string Connection::samples(RoundId round) const {
  const std::scoped_lock lock(mutex_);
  return heard_.at(round.number % 2).samples;
}

void Connection::send(const Message& message, const std::byte* body) {
  if (is_open_) unsent_.push_back({.message = message, .lent = body});
}

void Connection::send_status(const Status& status, std::string_view samples) {
  const auto send_copy = [this](Message::Kind kind, std::string_view body) {
    const Message message{.bytes = static_cast<std::uint32_t>(body.size()), .kind = kind};
    if (is_open_) unsent_.push_back({.message = message, .lent = nullptr, .copy = std::string(body)});
  };
  if (!samples.empty()) send_copy(Message::Kind::kSamples, samples);
  send_copy(Message::Kind::kStatus, {reinterpret_cast<const char*>(&status), sizeof status});
}

void Connection::flush() {
  if (unsent_.empty()) {
    stream_.flush();
    return;
  }
  std::vector<iovec> parts;
  for (auto one = unsent_.begin(); one != unsent_.end() && parts.size() < IOV_MAX; ++one) {
    const void* body = one->lent != nullptr ? static_cast<const void*>(one->lent) : one->copy.data();
    parts.insert(parts.end(),
                 {sys::part(&one->message, sizeof(Message)), sys::part(body, one->message.bytes)});
  }
  const sys::Stream::Result sent = stream_.send(parts, sent_of_first_);
  // The peer's last status may still be unread, so it is left to receive() to find that it has gone.
  if (sent.failed && (sent.error == EPIPE || sent.error == ECONNRESET)) return;
  sent_of_first_ += bytes_of(sent);
  while (!unsent_.empty() && sent_of_first_ >= sizeof(Message) + unsent_.front().message.bytes) {
    sent_of_first_ -= sizeof(Message) + unsent_.front().message.bytes;
    unsent_.pop_front();
  }
}

std::optional<std::uint64_t> Connection::first_unsent(std::size_t source) const {
  const auto first = std::ranges::find_if(
      unsent_, [source](const Unsent& one) { return one.lent != nullptr && one.message.source == source; });
  return first == unsent_.end() ? std::nullopt : std::optional(first->message.start);
}

void Connection::release_bodies() {
  if (sent_of_first_ > 0 && unsent_.front().lent != nullptr) {  // the stream needs the rest of this one
    Unsent& first = unsent_.front();
    first.copy.assign(reinterpret_cast<const char*>(std::exchange(first.lent, nullptr)), first.message.bytes);
  }
  std::erase_if(unsent_, [](const Unsent& one) { return one.lent != nullptr; });
  if (!has_status_or_samples()) place_ = nullptr;
}

bool Connection::has_status_or_samples() const {
  return message_.kind == Message::Kind::kStatus || message_.kind == Message::Kind::kSamples;
}

Connection::Got Connection::receive(std::size_t& budget) {
  while (true) {
    if (is_in_body_ && body_read_ == message_.bytes) {
      is_in_body_ = false;
      if (message_.kind == Message::Kind::kStatus) keep_status();
      return Got::kBody;
    }
    if (!is_in_body_ && next_read_ == sizeof next_) {
      begin_body();
      return Got::kHead;
    }
    const std::size_t read = budget > 0 ? read_more() : 0;
    if (read == 0) return Got::kNothing;
    budget -= std::min(budget, read);
  }
}

void Connection::begin_body() {
  message_ = next_;
  is_in_body_ = true;
  body_read_ = next_read_ = 0;
  place_ = nullptr;
  if (message_.kind == Message::Kind::kStatus) {
    if (message_.bytes != sizeof(Status)) throw Error("it sent a damaged status");
    place_ = reinterpret_cast<std::byte*>(&arriving_.status);
  } else if (message_.kind == Message::Kind::kSamples) {
    if (message_.bytes > limits::kSampleBytes) throw Error("it sent damaged samples");
    arriving_.samples.resize(message_.bytes);
    place_ = reinterpret_cast<std::byte*>(arriving_.samples.data());
  }
}

void Connection::keep_status() {
  if (!is_sound(arriving_.status)) throw Error("it sent a damaged status");
  incoming_ = arriving_.status.round;
  const std::scoped_lock lock(mutex_);
  Heard& heard = heard_.at(incoming_.number % 2);
  if (heard.status.round != incoming_ || !arriving_.samples.empty())
    heard.samples = std::exchange(arriving_.samples, {});
  heard.status = arriving_.status;
}

// The next head comes in the same call as the end of this body.
std::size_t Connection::read_more() {
  std::array<std::byte, 16 * limits::kKiB> dropped;  // NOLINT(cppcoreguidelines-init-variables): never read
  const std::size_t left = is_in_body_ ? message_.bytes - body_read_ : 0;
  const iovec body = place_ != nullptr && left > 0 ? iovec{place_ + body_read_, left}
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

std::size_t Connection::bytes_of(sys::Stream::Result moved) const {
  if (!moved.failed) return moved.bytes;
  if (moved.error == 0 || moved.error == ECONNRESET || moved.error == EPIPE)
    throw Error(concat("its process at ", address_, " ended, or closed its end"));
  throw Error(concat("the connection to ", address_, " broke: ", stream_.explain(moved.error)));
}

}  // namespace shoal::transfer
