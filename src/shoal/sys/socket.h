#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/sys/poller.h"
#include "shoal/sys/stream.h"

namespace shoal::sys {

struct Packet {
  std::string bytes;
  std::vector<Fd> fds;
};

std::pair<Fd, Fd> socket_pair();

// Each address of each network interface that is up, after that one's name.
std::vector<std::pair<std::string, std::string>> interfaces();

// A Unix socket in a folder, for this user and root. Its file goes with it.
class Listener : NonCopyable {
 public:
  Listener(const std::string& folder, std::string name);
  ~Listener();

  // Empty if nobody is waiting.
  [[nodiscard]] Fd accept() const;
  [[nodiscard]] int fd() const { return socket_.get(); }

 private:
  Fd folder_;
  std::string name_;
  Fd socket_;
};

// Packets and descriptors over a Unix stream socket, or packets over TCP. It never blocks: what the kernel
// will not take now waits for flush(). One thread at a time may use it.
class PacketSocket {
 public:
  explicit PacketSocket(Socket socket) : stream_(std::move(socket)) {}

  void send(Packet packet);
  void flush();
  // The next whole packet, if one has arrived.
  std::optional<Packet> receive();
  // Waits for it, and flushes meanwhile. Nothing at the deadline or at the end of the stream.
  std::optional<Packet> receive(Time deadline);
  // Always by way of this: a protected link may hold bytes that poll() cannot see.
  void watch(Poller& poller) const {
    if (!closed_) stream_.watch(poller, !unsent_.empty());
  }

  // True once receive() has seen the end of the stream.
  [[nodiscard]] bool closed() const { return closed_; }
  // Why it closed, if the link's protection failed. Empty if the peer only ended or was lost.
  [[nodiscard]] const std::string& trouble() const { return trouble_; }
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty() || stream_.has_unsent(); }
  [[nodiscard]] std::size_t unsent_bytes() const { return unsent_bytes_; }
  [[nodiscard]] int fd() const { return stream_.fd(); }

 private:
  Stream stream_;
  std::deque<Packet> unsent_;
  std::size_t sent_of_first_ = 0;
  std::size_t unsent_bytes_ = 0;
  std::string received_;
  std::deque<Fd> received_fds_;
  bool closed_ = false;
  std::string trouble_;
};

}  // namespace shoal::sys
