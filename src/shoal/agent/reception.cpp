#include "shoal/agent/reception.h"

#include "shoal/base/error.h"

namespace shoal::agent {

std::set<std::string> Reception::take_questions() {
  while (listener_) {
    sys::Fd peer = listener_->accept();
    if (!peer) break;
    visitors_.push_back({.socket = sys::PacketSocket(std::move(peer))});
  }
  std::set<std::string> questions;
  std::erase_if(visitors_, [&questions](Visitor& visitor) {
    try {
      visitor.socket.flush();
      while (const auto packet = visitor.socket.receive()) questions.insert(visitor.question = packet->bytes);
    } catch (const Error&) {
      return true;  // nonsense from a visitor must not end the run
    }
    return visitor.socket.closed();
  });
  return questions;
}

void Reception::answer(const std::string& question, const std::string& text) {
  for (Visitor& visitor : visitors_) {
    if (visitor.question != question) continue;
    visitor.question.clear();
    visitor.socket.send({.bytes = text, .fds = {}});
  }
}

void Reception::list_sockets(std::vector<pollfd>& watched) const {
  if (listener_) watched.push_back({.fd = listener_->fd(), .events = POLLIN, .revents = 0});
  for (const Visitor& visitor : visitors_)
    watched.push_back({.fd = visitor.socket.fd(), .events = visitor.socket.events(), .revents = 0});
}

}  // namespace shoal::agent
