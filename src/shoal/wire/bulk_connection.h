#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "shoal/sys/poller.h"
#include "shoal/sys/stream.h"
#include "shoal/wire/mirror.h"

namespace shoal::wire {

// A connection between two object managers. Either end asks for parts of the other's blobs, and answers come
// in the order of their questions, straight from one arena into the other. It never blocks. One thread at a
// time.
class BulkConnection {
 public:
  // The blob with this number, or an empty one.
  using Find = std::function<memory::Blob(std::uint64_t number)>;

  // `patience` is how long the other host may be silent while it owes an answer.
  BulkConnection(std::uint32_t host, sys::Socket socket, Duration patience, Find find);

  void ask(std::shared_ptr<const Mirror> mirror, memory::Extent part);
  // Reads and writes some. Throws an Error if the connection is broken.
  void move();
  // Of all that was asked for and has not come.
  void fail(const std::string& trouble);

  // Throws an Error once the patience has run out.
  void check_for_silence() const;

  [[nodiscard]] bool is_owed() const { return !asked_.empty(); }
  [[nodiscard]] std::uint32_t host() const { return host_; }
  [[nodiscard]] int fd() const { return stream_.fd(); }
  void watch(sys::Poller& poller) const;

 private:
  enum class Kind : std::uint8_t { kQuestion, kBytes, kGone };

  struct Header {
    std::uint64_t kind = 0;
    std::uint64_t number = 0;
    memory::Extent part{};
  };

  struct Message {
    Header header{};
    memory::View body{};
    std::size_t moved = 0;  // of both together

    [[nodiscard]] bool is_whole() const { return moved == sizeof header + body.bytes.size(); }
  };

  struct Question {
    std::shared_ptr<const Mirror> mirror;
    memory::Extent part;
  };

  // These return false if they would block.
  bool transfer(Message& message, bool sends);
  bool send_one();
  bool receive_one();
  void take_header();

  std::uint32_t host_;
  sys::Stream stream_;
  Duration patience_;
  Find find_;
  std::deque<Question> asked_;
  std::deque<Header> questions_;  // not yet sent
  std::deque<Header> owed_;
  std::optional<Message> sending_;
  Message receiving_;
  std::string trouble_;  // with the part that is being received
};

}  // namespace shoal::wire
