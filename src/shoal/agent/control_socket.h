#pragma once

#include <list>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shoal/sys/socket.h"

namespace shoal::agent {

// A socket in the run's folder, at which the `shoal` command, or any process of the run, asks the agent one
// thing or hands it packets. A question is a packet of words, and its answer is the next that is not empty.
class ControlSocket {
 public:
  // Throws an Error if the folder cannot hold a socket.
  void open(const std::string& folder, const std::string& name) { listener_.emplace(folder, name); }

  // Those that have come since the last time.
  std::vector<std::string> take_packets();
  std::set<std::string> take_questions();
  [[nodiscard]] bool is_asked(const std::string& question) const;
  void ask_for_patience(const std::string& question);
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
