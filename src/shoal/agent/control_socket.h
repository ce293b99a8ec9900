#pragma once

#include <list>
#include <optional>
#include <set>
#include <string>

#include "shoal/sys/socket.h"

namespace shoal::agent {

// The socket in the run's folder, at which the `shoal` command, or any process of the run, asks the agent one
// thing. A question is a packet with one word, and its answer is one packet.
class ControlSocket {
 public:
  // Throws an Error if the folder cannot hold a socket.
  void open(const std::string& folder) { listener_.emplace(folder, "agent.socket"); }

  // The questions that have come since the last time.
  std::set<std::string> take_questions();
  void answer(const std::string& question, const std::string& text);
  void watch(sys::Poller& poller) const;

 private:
  struct Client {
    sys::PacketSocket socket;
    std::string question{};
  };

  std::optional<sys::Listener> listener_;
  std::list<Client> clients_;
};

}  // namespace shoal::agent
