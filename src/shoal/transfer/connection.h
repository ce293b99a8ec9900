#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <string>

#include "shoal/sys/stream.h"
#include "shoal/transfer/end_memory.h"

namespace shoal::transfer {

// The head of what two ends say to each other over TCP. `bytes` more follow it. It belongs to the round of
// the last status before it.
struct Message {
  enum class Kind : std::uint8_t {
    kStatus,
    kPosition,  // a receiver has read its lane up to `end`
    kSegment,   // for the place from `start` to `end` of the lane of `source`
    kDelta,     // the same, as a delta
    kSamples,   // ahead of the first status that has them
    kResend,    // nothing is forwarded to this receiver after `end`, so the sender must send the rest
  };

  std::uint64_t start = 0;
  std::uint64_t end = 0;
  std::uint32_t bytes = 0;
  std::uint16_t source = 0;
  Kind kind = Kind::kStatus;
  std::uint8_t unused = 0;
};

// The way between two ends on two hosts. It lasts from push to push, and outlives a socket that breaks. It
// never blocks, and copies no segment.
//
// Any thread may ask for is_open(), status() and samples(). The rest needs the I/O loop's lock, and throws an
// Error when the socket is broken.
class Connection {
 public:
  enum class Got : std::uint8_t { kNothing, kHead, kBody };

  // `address` is the peer's, for messages.
  Connection(std::string address, Duration lost_after);

  // The socket has had its handshake.
  void open(sys::Socket socket);
  // What is unsent is dropped, and a peer that was in the middle of a round shows as having given up.
  void close(std::string_view reason);
  // The same, and so is what the kernel has taken.
  void break_off(std::string_view reason);
  [[nodiscard]] bool is_open() const { return is_open_; }
  [[nodiscard]] int fd() const { return stream_.fd(); }

  // What the peer last said in this round, or in another that takes the same place.
  [[nodiscard]] Status status(RoundId round) const;
  // Once that status has them.
  [[nodiscard]] std::string samples(RoundId round) const;
  // The round that the messages now arriving belong to.
  [[nodiscard]] RoundId incoming() const { return incoming_; }

  // The body must stay as it is until it has gone, or until release_bodies().
  void send(const Message& message, const std::byte* body = nullptr);
  void send_status(const Status& status, std::string_view samples);
  void flush();
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty() || stream_.has_unsent(); }
  void watch(sys::Poller& poller) const { stream_.watch(poller, !unsent_.empty()); }
  // The start of the first segment of this source that is still to go.
  [[nodiscard]] std::optional<std::uint64_t> first_unsent(std::size_t source) const;
  // Drops the segments that are still to go or come. No tensor or ring is touched afterwards.
  void release_bodies();

  // Each message gives kHead and then kBody. What it reads is taken off `budget`.
  Got receive(std::size_t& budget);
  [[nodiscard]] const Message& message() const { return message_; }
  [[nodiscard]] bool has_status_or_samples() const;
  // Where a segment's body goes, after kHead. Without this, it is dropped.
  void put_body_at(std::byte* place) { place_ = place; }

  // It is the peer's kernel that must answer, so a process that is busy or stopped is not taken for lost.
  void check_for_silence() const;

 private:
  struct Unsent {
    Message message;
    const std::byte* lent;  // if this is null, the body is `copy`
    std::string copy{};
  };

  // The last two rounds are kept, as in an EndMemory.
  struct Heard {
    Status status;
    std::string samples;
  };

  void begin_body();
  void keep_status();
  std::size_t read_more();
  // Throws an Error if it failed.
  [[nodiscard]] std::size_t bytes_of(sys::Stream::Result moved) const;

  sys::Stream stream_;
  std::atomic<bool> is_open_ = false;
  std::string address_;
  Duration lost_after_;

  mutable std::mutex mutex_;  // over these two
  std::array<Heard, 2> heard_{};
  std::optional<std::string> break_reason_;

  std::deque<Unsent> unsent_;
  std::size_t sent_of_first_ = 0;

  RoundId incoming_;
  Heard arriving_;
  Message message_;
  bool is_in_body_ = false;
  std::size_t body_read_ = 0;
  std::byte* place_ = nullptr;
  Message next_;
  std::size_t next_read_ = 0;
};

}  // namespace shoal::transfer
