#include "shoal/agent/control_socket.h"

#include "shoal/base/error.h"

namespace shoal::agent {

std::set<std::string> ControlSocket::take_questions() {
  while (listener_) {
    sys::Fd peer = listener_->accept();
    if (!peer) break;
    clients_.push_back({.socket = sys::PacketSocket(std::move(peer))});
  }
  std::set<std::string> questions;
  std::erase_if(clients_, [&questions](Client& client) {
    try {
      client.socket.flush();
      while (const auto packet = client.socket.receive()) questions.insert(client.question = packet->bytes);
    } catch (const Error&) {
      return true;  // nonsense from a client must not end the run
    }
    return client.socket.closed();
  });
  return questions;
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
