#include "shoal/transfer/imports.h"

#include <cstring>

#include "shoal/base/text.h"
#include "shoal/transfer/copy_engine.h"

namespace shoal::transfer {

Imports::Imports(const Rendezvous& rendezvous, std::uint32_t target, std::vector<layout::Segments> walks,
                 std::size_t ring_bytes)
    : rendezvous_(rendezvous),
      ring_bytes_(ring_bytes),
      walks_(std::move(walks)),
      told_(walks_.size()),
      arriving_(rendezvous.connections().size()),
      hears_upstream_(is_live(rendezvous.peers().upstream)) {
  for (const Peer& receiver : rendezvous.receivers()) {
    if (receiver.target == target) locals_.push_back({.peer = &receiver});
  }
  if (locals_.empty()) throw BadInput("a receiver is not among its push's receivers");
  for (std::size_t source = 0; source < walks_.size() && owns_rings(); ++source)
    store().arrived(source).store(0);
}

bool Imports::is_live(const std::shared_ptr<Connection>& neighbour) const {
  return neighbour && neighbour->is_open() && !rendezvous_.status_of(*neighbour).has_ended();
}

bool Imports::is_listening(const std::shared_ptr<Connection>& downstream) const {
  if (!is_live(downstream)) return false;
  const Status status = rendezvous_.status_of(*downstream);
  return status.stage == Stage::kAbsent || status.hears_upstream;  // its status may be on its way still
}

void Imports::open(const std::vector<Shards>& steady) {
  if (locals_.size() == 1) steady_ = &steady;
}

std::byte* Imports::ring(std::size_t source) const { return store().rings() + (source * ring_bytes_); }

std::uint64_t Imports::arrived(std::size_t source) const {
  return store().arrived(source).load(std::memory_order_acquire);
}

bool Imports::owes_position(std::size_t source) const {
  return rendezvous_.own().position(source).load() >= told_[source] + (ring_bytes_ / limits::kRingQuarters);
}

std::uint64_t Imports::freed(std::size_t source) const {
  const std::uint64_t read = rendezvous_.own().position(source).load();
  const auto& downstream = rendezvous_.peers().downstream;
  return downstream ? std::min(read, downstream->first_unsent(source).value_or(read)) : read;
}

void Imports::load() {
  // Once for all that came together, since a reader that is woken for each small segment slows both.
  if (std::exchange(has_news_, false)) {
    for (const LocalReceiver& local : locals_) local.peer->memory->ring();
  }
  if (hears_upstream_ && !is_live(rendezvous_.peers().upstream)) {
    hears_upstream_ = false;
    for (std::size_t source = 0; source < told_.size(); ++source) {
      if (rendezvous_.senders()[source].is_forwarded) to_ask_.push_back(source);
    }
  }
  std::erase_if(to_ask_, [this](std::size_t source) { return ask_for_the_rest(source); });
  const auto& downstream = rendezvous_.peers().downstream;
  if (is_forwarding_ && !(downstream->has_unsent() && is_live(downstream))) {
    downstream->release_bodies();
    is_forwarding_ = false;
    rendezvous_.own().ring();
  }
  for (std::size_t source = 0; source < told_.size(); ++source) {
    const auto& connection = rendezvous_.senders()[source].connection;
    if (!connection || !owes_position(source)) continue;
    if (const std::uint64_t position = freed(source); told_[source].exchange(position) != position)
      connection->send({.end = position, .kind = Message::Kind::kPosition});
  }
}

bool Imports::ask_for_the_rest(std::size_t source) const {
  const Peer& sender = rendezvous_.senders()[source];
  if (!rendezvous_.status_of(sender).has_started) return false;
  sender.connection->send({.end = arrived(source), .kind = Message::Kind::kResend});
  return true;
}

void Imports::check_that_it_is_sound(std::size_t peer, const Message& message) const {
  const std::vector<Peer>& senders = rendezvous_.senders();
  const bool is_from_upstream =
      peer == senders.size() && message.source < senders.size() && senders[message.source].is_forwarded;
  const bool is_from_source = peer == message.source && peer < senders.size() && !senders[peer].is_external;
  const bool is_segment = message.kind == Message::Kind::kSegment || message.kind == Message::Kind::kDelta;
  const std::uint64_t size = message.end - message.start;
  if (!(is_from_upstream || is_from_source) || !is_segment || size < SegmentHeader::kBytes + message.bytes ||
      size > ring_bytes_ - (message.start % ring_bytes_) ||
      message.start > sys::round_up(arrived(message.source), ring_bytes_))
    throw Error("it sent a damaged message");
}

std::byte* Imports::place_for(std::size_t peer, const Message& message) {
  check_that_it_is_sound(peer, message);
  std::optional<Arriving>& arriving = arriving_[peer];
  arriving.reset();
  // A connection upstream may have opened only after the senders were told to feed this host themselves.
  if (message.end <= arrived(message.source) || (peer != message.source && !hears_upstream_)) return nullptr;
  check_that_place_is_free(message);
  if (std::byte* place = place_in_tensor(message)) {
    arriving = {.form = SegmentHeader::Form::kInTensor, .body = place};
  } else {
    const bool is_delta = message.kind == Message::Kind::kDelta;
    arriving = {.form = is_delta ? SegmentHeader::Form::kDelta : SegmentHeader::Form::kWhole,
                .body = ring(message.source) + (message.start % ring_bytes_) + SegmentHeader::kBytes};
  }
  return arriving->body;
}

// The sender goes on without a receiver whose connection breaks, but that one may still be using the ring.
void Imports::check_that_place_is_free(const Message& message) {
  const std::size_t first = rendezvous_.first_carrier(message.source, locals_.size());
  bool carried_before = true;
  for (std::size_t step = 0; step < locals_.size(); ++step) {
    LocalReceiver& local = locals_[(first + step) % locals_.size()];
    const EndMemory& memory = *local.peer->memory;
    const bool is_own = &memory == &rendezvous_.own();
    carried_before = carried_before && !is_own;
    // What this end has told is a bound on what it has freed, and is quicker to find.
    const std::uint64_t read = is_own ? told_[message.source].load() : memory.position(message.source).load();
    if (local.has_left || (!carried_before && read + ring_bytes_ >= message.end)) continue;
    local.has_left = rendezvous_.status_of(*local.peer, true).has_ended();
    if (!local.has_left) throw Error(concat("it lost its connection to ", local.peer->label));
  }
}

std::byte* Imports::place_in_tensor(const Message& message) const {
  const std::vector<Shards>* steady = steady_;
  const layout::Segment* segment = walks_[message.source].current();
  if (steady == nullptr || segment == nullptr || message.kind != Message::Kind::kSegment) return nullptr;
  const Shards& shards = (*steady)[segment->tensor];
  if (shards.empty() || segment->bytes() != message.bytes) return nullptr;
  return CopyEngine::run_of(shards, *segment, false);
}

void Imports::take(std::size_t peer, const Message& message) {
  const std::optional<Arriving> arriving = std::exchange(arriving_[peer], std::nullopt);
  if (!arriving || message.end <= arrived(message.source)) return;
  if (locals_.size() == 1) walks_[message.source].advance();
  const auto& downstream = rendezvous_.peers().downstream;
  if (rendezvous_.senders()[message.source].is_passed_on && is_listening(downstream)) {
    downstream->send(message, arriving->body);
    is_forwarding_ = true;
  }
  const SegmentHeader header{.delta_bytes = message.bytes, .form = arriving->form};
  std::memcpy(ring(message.source) + (message.start % ring_bytes_), &header, sizeof header);
  store().arrived(message.source).store(message.end, std::memory_order_release);
  has_news_ = true;
}

}  // namespace shoal::transfer
