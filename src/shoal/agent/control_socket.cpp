#include "shoal/agent/control_socket.h"

#include <algorithm>

#include "shoal/base/error.h"

namespace shoal::agent {

std::vector<std::string> ControlSocket::take_packets() {
  while (listener_) {
    sys::Fd peer = listener_->accept();
    if (!peer) break;
    clients_.push_back({.socket = sys::PacketSocket(std::move(peer))});
  }
  std::vector<std::string> packets;
  std::erase_if(clients_, [&packets](Client& client) {
    try {
      client.socket.flush();
      while (const auto packet = client.socket.receive()) packets.push_back(client.question = packet->bytes);
    } catch (const Error&) {
      return true;  // nonsense from a client must not end the run
    }
    return client.socket.closed();
  });
  return packets;
}

std::set<std::string> ControlSocket::take_questions() {
  const std::vector<std::string> packets = take_packets();
  return {packets.begin(), packets.end()};
}

bool ControlSocket::is_asked(const std::string& question) const {
  return std::ranges::find(clients_, question, &Client::question) != clients_.end();
}

void ControlSocket::ask_for_patience(const std::string& question) {
  for (Client& client : clients_) {
    if (client.question == question) client.socket.send({});
  }
}

void ControlSocket::answer(const std::string& question, const std::string& text) {
  for (Client& client : clients_) {
    if (client.question != question) continue;
    client.question.clear();
    client.socket.send({.bytes = text, .fds = {}});
  }
}

void ControlSocket::watch(sys::Poller& poller) const {
  if (listener_) poller.watch(listener_->fd());
  for (const Client& client : clients_) client.socket.watch(poller);
}

}  // namespace shoal::agent
