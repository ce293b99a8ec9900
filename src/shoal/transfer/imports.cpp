#include "shoal/transfer/imports.h"

#include <cstring>

#include "shoal/base/text.h"
#include "shoal/transfer/pump.h"

namespace shoal::transfer {

Imports::Imports(const Meeting& meeting, std::uint32_t target, std::vector<layout::Segments> walks,
                 std::size_t ring_bytes)
    : meeting_(meeting), ring_bytes_(ring_bytes), walks_(std::move(walks)), lanes_(walks_.size()) {
  for (const Peer& receiver : meeting.receivers()) {
    if (receiver.target == target) mates_.push_back({.peer = &receiver});
  }
  if (mates_.empty()) throw BadInput("a receiver is not among its push's receivers");
}

void Imports::prepare() const {
  if (&store() != &meeting_.own()) return;
  for (std::size_t source = 0; source < lanes_.size(); ++source) {
    if (!meeting_.senders()[source].connection) continue;
    store().reserve_rings(source * ring_bytes_, ring_bytes_);
    store().arrived(source).store(0);
  }
}

void Imports::open(const std::vector<Shards>& steady) {
  if (mates_.size() > 1 || is_open_) return;
  steady_ = steady;
  is_open_ = true;
}

std::byte* Imports::ring(std::size_t source) const { return store().rings() + (source * ring_bytes_); }

std::uint64_t Imports::arrived(std::size_t source) const {
  return store().arrived(source).load(std::memory_order_acquire);
}

bool Imports::owes_position(std::size_t source) const {
  return meeting_.own().position(source).load() >=
         lanes_[source].told + (ring_bytes_ / limits::kRingQuarters);
}

void Imports::load() {
  // Until then, its positions are the last push's.
  if (meeting_.own().status(meeting_.round()).load().round != meeting_.round()) return;
  for (std::size_t source = 0; source < lanes_.size(); ++source) {
    const auto& connection = meeting_.senders()[source].connection;
    if (!connection || !connection->is_open() || !owes_position(source)) continue;
    lanes_[source].told = meeting_.own().position(source).load();
    connection->send({.end = lanes_[source].told, .kind = Message::Kind::kPosition});
  }
}

std::byte* Imports::place_for(std::size_t source, const Message& message) {
  const std::uint64_t size = message.end - message.start;
  if (message.kind == Message::Kind::kPosition || size < Label::kBytes + message.bytes ||
      size > ring_bytes_ - (message.start % ring_bytes_))
    throw Error("it sent a damaged message");
  std::optional<Label::Form>& form = lanes_[source].arriving;
  form.reset();
  if (message.end <= arrived(source)) return nullptr;
  check_that_place_is_free(source, message);
  if (std::byte* place = place_in_tensor(source, message)) {
    form = Label::Form::kInTensor;
    return place;
  }
  form = message.kind == Message::Kind::kDelta ? Label::Form::kDelta : Label::Form::kWhole;
  return ring(source) + (message.start % ring_bytes_) + Label::kBytes;
}

// The sender goes on without a receiver whose connection breaks, but that one may still be using the ring.
void Imports::check_that_place_is_free(std::size_t source, const Message& message) {
  bool carried_before = true;
  for (std::size_t turn = 0; turn < mates_.size(); ++turn) {
    Mate& mate = mates_[(first_carrier(source, mates_.size()) + turn) % mates_.size()];
    const Port& port = *mate.peer->port;
    carried_before = carried_before && &port != &meeting_.own();
    if (mate.has_left || (!carried_before && port.position(source).load() + ring_bytes_ >= message.end))
      continue;
    mate.has_left = meeting_.status_of(*mate.peer, true).has_ended();
    if (!mate.has_left) throw Error(concat("it lost its connection to ", mate.peer->label));
  }
}

std::byte* Imports::place_in_tensor(std::size_t source, const Message& message) {
  layout::Segments& walk = walks_[source];
  if (mates_.size() > 1 || walk.current() == nullptr) return nullptr;
  std::byte* place = nullptr;
  const layout::Segment& segment = *walk.current();
  if (is_open_ && message.kind == Message::Kind::kSegment && !steady_[segment.tensor].empty()) {
    const memory::Array target = Pump::part_of(steady_[segment.tensor], segment, false);
    if (target.is_packed() && target.bytes() == message.bytes) place = target.data;
  }
  walk.advance();
  return place;
}

void Imports::take(std::size_t source, const Message& message) {
  if (!lanes_[source].arriving) return;
  const Label label{.delta_bytes = message.bytes, .form = *lanes_[source].arriving};
  std::memcpy(ring(source) + (message.start % ring_bytes_), &label, sizeof label);
  store().arrived(source).store(message.end, std::memory_order_release);
  for (const Mate& mate : mates_) mate.peer->port->ring();
}

}  // namespace shoal::transfer
