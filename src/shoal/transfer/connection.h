#pragma once

#include <deque>
#include <string>

#include "shoal/sys/stream.h"
#include "shoal/transfer/end_memory.h"

namespace shoal::transfer {

// The head of what two ends say to each other over TCP. `bytes` more follow it.
struct Message {
  enum class Kind : std::uint8_t {
    kStatus,
    kPosition,  // a receiver has read its lane up to `end`
    kSegment,   // for the place from `start` to `end` of the lane
    kDelta,     // the same, as a delta
    kSamples,   // ahead of the first status that has them
  };

  std::uint64_t start = 0;
  std::uint64_t end = 0;
  std::uint32_t bytes = 0;
  Kind kind = Kind::kStatus;
  std::array<std::uint8_t, 3> unused{};
};

// The way between a sender and a receiver on two hosts, for one push. It never blocks and copies nothing.
// Any thread may ask for status(); the rest is for the I/O loop's, and throws an Error when the way is
// broken.
class Connection {
 public:
  enum class Got : std::uint8_t { kNothing, kHead, kBody };

  // The socket has had its handshake. `address` is the peer's, for messages.
  Connection(sys::Fd socket, std::string address, Duration lost_after);

  // What the peer last said.
  [[nodiscard]] Status status() const { return status_.load(); }
  void set_status(const Status& status) { status_.store(status); }

  // The peer's. They are whole, and stay as they are, once its status has them.
  std::string& samples() { return samples_; }

  // The body must stay as it is until nothing is unsent.
  void send(const Message& message, const std::byte* body = nullptr);
  void flush();
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }

  // Each message gives kHead and then kBody. What it reads is taken off `budget`.
  Got receive(std::size_t& budget);
  [[nodiscard]] const Message& message() const { return message_; }
  // Where the body goes, after kHead. Null, at any time, drops the rest of it.
  void put_body_at(std::byte* place) { place_ = place; }

  // It is the peer's kernel that must answer, so a process that is busy or stopped is not taken for lost.
  void check_for_silence() const;

  // What is unsent is dropped, and neither kernel keeps the port.
  void reset();
  // What the kernel has taken is still delivered.
  void close();
  [[nodiscard]] bool is_open() const { return fd() >= 0; }
  [[nodiscard]] int fd() const { return stream_.fd(); }

 private:
  struct Unsent {
    Message message;
    const std::byte* body;
  };

  std::size_t read_more();
  // Throws an Error if it failed.
  [[nodiscard]] std::size_t bytes_of(sys::Stream::Result moved) const;

  sys::Stream stream_;
  std::string address_;
  Duration lost_after_;
  Published<Status> status_{};
  std::string samples_;

  std::deque<Unsent> unsent_;
  std::size_t sent_of_first_ = 0;

  Message message_;
  bool is_in_body_ = false;
  std::size_t body_read_ = 0;
  std::byte* place_ = nullptr;
  Message next_;
  std::size_t next_read_ = 0;
};

}  // namespace shoal::transfer
