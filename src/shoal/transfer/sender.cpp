#include "shoal/transfer/sender.h"

#include <algorithm>
#include <cstring>

#include "shoal/memory/delta.h"
#include "shoal/wire/codec.h"

namespace shoal::transfer {

Sender::Sender(std::shared_ptr<const layout::Reshard> plan, bool deltas, std::size_t ring_bytes)
    : Pump(std::move(plan), ring_bytes), deltas_(deltas), layouts_(this->plan().holdings().targets.size()) {}

void Sender::offer(std::uint64_t version, const std::vector<std::uint32_t>& on_devices,
                   std::string about_devices) {
  LoanNote note{.about_devices = std::move(about_devices)};
  if (!deltas_) note.add_shared(bound());
  for (const std::uint32_t tensor : on_devices) note.tensors.push_back({.number = tensor});
  lent_.clear();
  for (const LoanNote::Tensor& tensor : note.tensors) lent_.insert(tensor.number);
  wire::Frame frame;
  wire::Writer(frame).put(note);

  const Port& port = meeting().own();
  port.write_note(frame.body);
  port.reserve_rings(layouts_.size() * ring_bytes());
  for (std::uint32_t target = 0; target < layouts_.size(); ++target) {
    port.position(target).store(0);
    // Now, while a shortage of memory can still refuse the push.
    if (deltas_ && layouts_[target].last_sent.empty()) layouts_[target].last_sent.resize(bytes_for(target));
  }
  meeting().announce({.version = version,
                      .note_bytes = static_cast<std::uint32_t>(frame.body.size()),
                      .stage = Stage::kReady});
}

std::size_t Sender::bytes_for(std::uint32_t target) const {
  std::size_t bytes = 0;
  for (auto segments = segments_of(plan().index(), target); segments.current() != nullptr; segments.advance())
    bytes += segments.current()->bytes();
  return bytes;
}

bool Sender::start(Time deadline) {
  if (!meeting().wait_until_ready(meeting().senders(), deadline) ||
      !meeting().wait_until_ready(meeting().receivers(), deadline))
    return false;
  if (!meeting().all_borrow()) lent_.clear();
  for (Layout& layout : layouts_) layout.readers.clear();
  for (const Peer& receiver : meeting().receivers())
    layouts_.at(receiver.target).readers.emplace_back(&receiver);
  for (std::uint32_t target = 0; target < layouts_.size(); ++target) {
    Layout& layout = layouts_[target];
    const auto holds_last_sent = [&](const Reader& reader) {
      return meeting().status_of(*reader.peer).baseline == layout.last_sent_in;
    };
    layout.keeps_copy = deltas_ && lent_.empty();
    layout.sends_delta = layout.keeps_copy && layout.last_sent_in != RoundId{} &&
                         std::ranges::all_of(layout.readers, holds_last_sent);
    // No receiver has this round as its baseline unless it got all of it.
    if (!layout.readers.empty()) layout.last_sent_in = layout.keeps_copy ? meeting().round() : RoundId{};
    add_lane(plan().index(), target, meeting().own().rings());
  }
  return true;
}

bool Sender::finish(Time deadline) {
  if (!meeting().wait_until_ended(meeting().receivers(), deadline)) return false;
  for (const Peer& receiver : meeting().receivers()) {
    if (meeting().status_of(receiver).stage != Stage::kDone)
      throw Meeting::failure_of(receiver, meeting().status_of(receiver, true));
  }
  return true;
}

Pump::Way Sender::way_of(std::size_t lane, std::uint32_t tensor) const {
  return layouts_[lane].readers.empty() || lent_.contains(tensor) ? Way::kNone : Way::kRing;
}

std::uint64_t Sender::limit_of(std::size_t lane) const {
  // With no reader left, this still keeps its own threads out of each other's places.
  std::uint64_t limit = meeting().own().position(lane).load() + ring_bytes();
  for (const Reader& reader : layouts_[lane].readers) {
    if (reader.has_left) continue;
    limit = std::min(
        limit, reader.peer->port->position(plan().index()).load(std::memory_order_acquire) + ring_bytes());
  }
  return limit;
}

std::size_t Sender::work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) {
  const layout::Segment& segment = job.segment;
  Layout& layout = layouts_[lane];
  const std::span body(job.place + Label::kBytes, segment.bytes());
  const memory::Array source = part_of(bound()[segment.tensor], segment, true);
  const memory::Cast cast = cast_of(segment);
  std::optional<std::size_t> delta;
  if (!layout.sends_delta) {
    memory::copy(packed(segment, body.data()), source, {.cast = cast});
    if (layout.keeps_copy) std::memcpy(&layout.last_sent[job.earlier], body.data(), body.size());
  } else {
    std::span<const std::byte> now(source.data, body.size());
    if (cast.changes() || !source.is_packed()) {
      scratch.resize(body.size());
      memory::copy(packed(segment, scratch.data()), source, {.cast = cast});
      now = scratch;
    }
    delta = memory::make_delta(body, std::span(layout.last_sent).subspan(job.earlier, body.size()), now,
                               segment.target_kind->item_size);
    if (!delta) std::ranges::copy(now, body.begin());
  }
  const Label label{.delta_bytes = delta.value_or(0), .is_delta = delta.has_value()};
  std::memcpy(job.place, &label, sizeof label);
  return delta.value_or(body.size());
}

void Sender::wake_readers_of_position(std::size_t lane) const {
  for (const Reader& reader : layouts_[lane].readers) reader.peer->port->ring();
}

// The other receivers still get their weights.
void Sender::check_peers(std::size_t lane, bool look_for_death) {
  for (Reader& reader : layouts_[lane].readers) {
    if (reader.has_left || meeting().status_of(*reader.peer, look_for_death).stage == Stage::kReady) continue;
    reader.has_left = true;
    meeting().own().ring();
  }
}

}  // namespace shoal::transfer
