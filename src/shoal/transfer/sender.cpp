#include "shoal/transfer/sender.h"

#include <algorithm>
#include <cstring>

#include "shoal/memory/delta.h"
#include "shoal/wire/codec.h"

namespace shoal::transfer {

Sender::Sender(std::shared_ptr<const layout::Reshard> plan, bool deltas, std::size_t ring_bytes)
    : CopyEngine(std::move(plan), ring_bytes),
      deltas_(deltas),
      layouts_(this->plan().holdings().targets.size()) {}

void Sender::reach_other_hosts() {
  exports_.reset();
  if (std::ranges::all_of(rendezvous().receivers(), [](const Peer& peer) { return !peer.connection; }))
    return;
  exports_ = std::make_shared<Exports>(rendezvous(), plan().index(), layouts_.size(), ring_bytes());
  rendezvous().start_io(rendezvous().receivers(), exports_);
}

void Sender::offer(std::uint64_t version, const std::vector<std::uint32_t>& on_devices,
                   std::string about_devices) {
  SharedTensors note{.about_devices = std::move(about_devices)};
  if (!deltas_ && !rendezvous().spans_hosts()) note.add_shared(bound());
  is_steady_.clear();
  for (const Shards& shards : bound()) is_steady_.push_back(!shards.empty());
  for (const std::uint32_t tensor : on_devices) note.tensors.push_back({.number = tensor});
  lent_.clear();
  for (const SharedTensors::Tensor& tensor : note.tensors) lent_.insert(tensor.number);
  wire::Frame frame;
  wire::Writer(frame).put(note);

  const EndMemory& memory = rendezvous().own();
  memory.write_note(frame.body);
  memory.reserve_rings(0, layouts_.size() * ring_bytes());
  for (std::uint32_t target = 0; target < layouts_.size(); ++target) {
    memory.position(target).store(0);
    // Now, while a shortage of memory can still refuse the push.
    if (deltas_ && layouts_[target].last_sent.empty()) layouts_[target].last_sent.resize(bytes_for(target));
  }
  rendezvous().announce({.version = version,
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
  if (!rendezvous().wait_until_ready(rendezvous().senders(), deadline) ||
      !rendezvous().wait_until_ready(rendezvous().receivers(), deadline))
    return false;
  if (!rendezvous().all_borrow()) lent_.clear();
  for (Layout& layout : layouts_) layout.readers.clear();
  std::vector<bool> is_held(layouts_.size(), true);  // what was last sent, by all of a layout's receivers
  for (const Peer& receiver : rendezvous().receivers()) {
    Layout& layout = layouts_.at(receiver.target);
    if (receiver.memory) layout.readers.emplace_back(&receiver);
    if (rendezvous().status_of(receiver).baseline != layout.last_sent_in) is_held[receiver.target] = false;
  }
  for (std::uint32_t target = 0; target < layouts_.size(); ++target) {
    Layout& layout = layouts_[target];
    layout.keeps_copy = deltas_ && lent_.empty();
    layout.sends_delta = layout.keeps_copy && layout.last_sent_in != RoundId{} && is_held[target];
    // No receiver has this round as its baseline unless it got all of it.
    if (!layout.readers.empty() || is_exported(target))
      layout.last_sent_in = layout.keeps_copy ? rendezvous().round() : RoundId{};
    add_lane(plan().index(), target, rendezvous().own().rings() + (target * ring_bytes()));
  }
  if (rendezvous().spans_hosts()) {
    Status status = rendezvous().own().status(rendezvous().round()).load();
    status.version = rendezvous().latest_version();
    status.has_started = true;
    rendezvous().announce(status);
  }
  return true;
}

bool Sender::finish(Time deadline) {
  if (!rendezvous().wait_until_ended(rendezvous().receivers(), deadline)) return false;
  rendezvous().stop_io();
  for (const Peer& receiver : rendezvous().receivers()) {
    if (rendezvous().status_of(receiver).stage != Stage::kDone)
      throw Rendezvous::failure_of(receiver, rendezvous().status_of(receiver, true));
  }
  return true;
}

CopyEngine::Way Sender::way_of(std::size_t lane, std::uint32_t tensor) const {
  const bool is_read = !layouts_[lane].readers.empty() || is_exported(lane);
  return is_read && !lent_.contains(tensor) ? Way::kRing : Way::kNone;
}

std::uint64_t Sender::limit_of(std::size_t lane) const {
  // With no reader left, this still keeps its own threads out of each other's places.
  std::uint64_t freed = rendezvous().own().position(lane).load();
  if (is_exported(lane)) freed = std::min(freed, exports_->freed(lane));
  for (const Reader& reader : layouts_[lane].readers) {
    if (reader.has_left) continue;
    freed = std::min(freed, reader.peer->memory->position(plan().index()).load(std::memory_order_acquire));
  }
  return freed + ring_bytes();
}

std::size_t Sender::work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) {
  const layout::Segment& segment = job.segment;
  Layout& layout = layouts_[lane];
  const memory::Array source = part_of(bound()[segment.tensor], segment, true);
  const bool skips_ring = layout.readers.empty() && !layout.keeps_copy && is_steady_[segment.tensor] &&
                          !cast_of(segment).changes() && source.is_packed();
  const std::optional<std::size_t> delta = skips_ring ? std::nullopt : stage(layout, job, source, scratch);
  const std::size_t bytes = delta.value_or(segment.bytes());
  if (is_exported(lane)) {
    exports_->post(lane,
                   {.start = job.start,
                    .end = job.end,
                    .bytes = static_cast<std::uint32_t>(bytes),
                    .kind = delta ? Message::Kind::kDelta : Message::Kind::kSegment},
                   skips_ring ? source.data : job.place + SegmentHeader::kBytes);
  }
  return bytes;
}

std::optional<std::size_t> Sender::stage(Layout& layout, const Job& job, const memory::Array& source,
                                         std::vector<std::byte>& scratch) {
  const layout::Segment& segment = job.segment;
  const std::span body(job.place + SegmentHeader::kBytes, segment.bytes());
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
  const SegmentHeader header{.delta_bytes = delta.value_or(0),
                             .form = delta ? SegmentHeader::Form::kDelta : SegmentHeader::Form::kWhole};
  std::memcpy(job.place, &header, sizeof header);
  return delta;
}

void Sender::wake_readers_of_position(std::size_t lane) const {
  for (const Reader& reader : layouts_[lane].readers) reader.peer->memory->ring();
  if (is_exported(lane)) rendezvous().wake_io();
}

// The other receivers still get their weights.
void Sender::check_peers(std::size_t lane, bool look_for_death) {
  for (Reader& reader : layouts_[lane].readers) {
    if (reader.has_left || rendezvous().status_of(*reader.peer, look_for_death).stage == Stage::kReady)
      continue;
    reader.has_left = true;
    rendezvous().own().ring();
  }
}

}  // namespace shoal::transfer
