#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "shoal/base/clock.h"
#include "shoal/sys/fd.h"

namespace shoal::sys {

struct Packet {
  std::string bytes;
  std::vector<Fd> fds;
};

std::pair<Fd, Fd> socket_pair();

// Each address of each network interface that is up, after that one's name.
std::vector<std::pair<std::string, std::string>> interfaces();

// A Unix socket in a folder, for this user and root. Its file goes with it.
class Listener {
 public:
  Listener(const std::string& folder, std::string name);
  Listener(const Listener&) = delete;
  Listener& operator=(const Listener&) = delete;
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
  explicit PacketSocket(Fd socket) : socket_(std::move(socket)) {}

  void send(Packet packet);
  void flush();
  // The next whole packet, if one has arrived.
  std::optional<Packet> receive();

  // True once receive() has seen the end of the stream.
  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool has_unsent() const { return !unsent_.empty(); }
  [[nodiscard]] std::size_t unsent_bytes() const { return unsent_bytes_; }
  [[nodiscard]] int fd() const { return socket_.get(); }
  // What to poll for.
  [[nodiscard]] short events() const;

 private:
  bool read_more();

  Fd socket_;
  std::deque<Packet> unsent_;
  std::size_t unsent_bytes_ = 0;
  std::string received_;
  std::deque<Fd> received_fds_;
  bool closed_ = false;
};

// Has the kernel probe a quiet TCP connection, and never give up by itself. Not TCP_USER_TIMEOUT, which also
// ends a connection whose reader is only stopped.
void keep_probing(const Fd& socket, Duration patience);
// For how long the peer's kernel has ignored this one. Zero while it answers.
Duration silence_of(const Fd& socket);

}  // namespace shoal::sys
