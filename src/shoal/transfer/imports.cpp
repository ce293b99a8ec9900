#include "shoal/transfer/imports.h"

#include <cstring>

#include "shoal/base/text.h"
#include "shoal/transfer/copy_engine.h"

namespace shoal::transfer {

Imports::Imports(const Rendezvous& rendezvous, std::uint32_t target, std::vector<layout::Segments> walks,
                 std::size_t ring_bytes)
    : rendezvous_(rendezvous), ring_bytes_(ring_bytes), walks_(std::move(walks)), lanes_(walks_.size()) {
  for (const Peer& receiver : rendezvous.receivers()) {
    if (receiver.target == target) locals_.push_back({.peer = &receiver});
  }
  if (locals_.empty()) throw BadInput("a receiver is not among its push's receivers");
}

void Imports::prepare() const {
  if (&store() != &rendezvous_.own()) return;
  for (std::size_t source = 0; source < lanes_.size(); ++source) {
    if (!rendezvous_.senders()[source].connection) continue;
    store().reserve_rings(source * ring_bytes_, ring_bytes_);
    store().arrived(source).store(0);
  }
}

void Imports::open(const std::vector<Shards>& steady) {
  if (locals_.size() > 1 || is_open_) return;
  steady_ = steady;
  is_open_ = true;
}

std::byte* Imports::ring(std::size_t source) const { return store().rings() + (source * ring_bytes_); }

std::uint64_t Imports::arrived(std::size_t source) const {
  return store().arrived(source).load(std::memory_order_acquire);
}

bool Imports::owes_position(std::size_t source) const {
  return rendezvous_.own().position(source).load() >=
         lanes_[source].told + (ring_bytes_ / limits::kRingQuarters);
}

void Imports::load() {
  // Until then, its positions are the last push's.
  if (rendezvous_.own().status(rendezvous_.round()).load().round != rendezvous_.round()) return;
  for (std::size_t source = 0; source < lanes_.size(); ++source) {
    const auto& connection = rendezvous_.senders()[source].connection;
    if (!connection || !connection->is_open() || !owes_position(source)) continue;
    lanes_[source].told = rendezvous_.own().position(source).load();
    connection->send({.end = lanes_[source].told, .kind = Message::Kind::kPosition});
  }
}

std::byte* Imports::place_for(std::size_t source, const Message& message) {
  const std::uint64_t size = message.end - message.start;
  if (message.kind == Message::Kind::kPosition || size < SegmentHeader::kBytes + message.bytes ||
      size > ring_bytes_ - (message.start % ring_bytes_))
    throw Error("it sent a damaged message");
  std::optional<SegmentHeader::Form>& form = lanes_[source].arriving;
  form.reset();
  if (message.end <= arrived(source)) return nullptr;
  check_that_place_is_free(source, message);
  if (std::byte* place = place_in_tensor(source, message)) {
    form = SegmentHeader::Form::kInTensor;
    return place;
  }
  form = message.kind == Message::Kind::kDelta ? SegmentHeader::Form::kDelta : SegmentHeader::Form::kWhole;
  return ring(source) + (message.start % ring_bytes_) + SegmentHeader::kBytes;
}

// The sender goes on without a receiver whose connection breaks, but that one may still be using the ring.
void Imports::check_that_place_is_free(std::size_t source, const Message& message) {
  bool carried_before = true;
  for (std::size_t step = 0; step < locals_.size(); ++step) {
    LocalReceiver& local = locals_[(first_carrier(source, locals_.size()) + step) % locals_.size()];
    const EndMemory& memory = *local.peer->memory;
    carried_before = carried_before && &memory != &rendezvous_.own();
    if (local.has_left || (!carried_before && memory.position(source).load() + ring_bytes_ >= message.end))
      continue;
    local.has_left = rendezvous_.status_of(*local.peer, true).has_ended();
    if (!local.has_left) throw Error(concat("it lost its connection to ", local.peer->label));
  }
}

std::byte* Imports::place_in_tensor(std::size_t source, const Message& message) {
  layout::Segments& walk = walks_[source];
  if (locals_.size() > 1 || walk.current() == nullptr) return nullptr;
  std::byte* place = nullptr;
  const layout::Segment& segment = *walk.current();
  if (is_open_ && message.kind == Message::Kind::kSegment && !steady_[segment.tensor].empty()) {
    const memory::Array target = CopyEngine::part_of(steady_[segment.tensor], segment, false);
    if (target.is_packed() && target.bytes() == message.bytes) place = target.data;
  }
  walk.advance();
  return place;
}

void Imports::take(std::size_t source, const Message& message) {
  if (!lanes_[source].arriving) return;
  const SegmentHeader header{.delta_bytes = message.bytes, .form = *lanes_[source].arriving};
  std::memcpy(ring(source) + (message.start % ring_bytes_), &header, sizeof header);
  store().arrived(source).store(message.end, std::memory_order_release);
  for (const LocalReceiver& local : locals_) local.peer->memory->ring();
}

}  // namespace shoal::transfer
