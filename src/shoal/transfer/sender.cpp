#include "shoal/transfer/sender.h"

#include <algorithm>
#include <cstring>

#include "shoal/memory/delta.h"
#include "shoal/wire/codec.h"

namespace shoal::transfer {

Sender::Sender(std::shared_ptr<const layout::Reshard> plan, bool deltas, std::size_t ring_bytes)
    : CopyEngine(std::move(plan), ring_bytes),
      deltas_(deltas),
      layouts_(static_cast<std::uint32_t>(this->plan().holdings().targets.size())),
      own_tensors_(this->plan().own_tensors().size()),
      lanes_(2UL * layouts_) {}

void Sender::offer(Offer offer) {
  const std::uint32_t note_bytes = write_note(offer.on_devices, std::move(offer.about_devices));
  // Now, while a shortage of memory can still refuse the push.
  reserve_rings(lent_.empty() || lent_.size() == own_tensors_ ? layouts_ : lanes_.size());
  for (const Peer& receiver : rendezvous().receivers()) {
    std::vector<std::byte>& copy = lanes_.at(receiver.target).last_sent;
    if (deltas_ && !receiver.is_external && copy.empty()) copy.resize(bytes_for(receiver.target));
  }
  for (std::size_t lane = 0; lane < lanes_.size(); ++lane) rendezvous().own().position(lane).store(0);
  rendezvous().announce(
      {.version = offer.version, .named = offer.named, .note_bytes = note_bytes, .stage = Stage::kReady});
}

std::uint32_t Sender::write_note(const std::vector<std::uint32_t>& on_devices, std::string about_devices) {
  SharedTensors note{.about_devices = std::move(about_devices)};
  const auto could_borrow = [](const Peer& peer) { return peer.memory && !peer.is_external; };
  if (may_have_shared_ && !deltas_ && std::ranges::any_of(rendezvous().receivers(), could_borrow))
    note.add_shared(steady());
  may_have_shared_ = !note.tensors.empty();
  for (const std::uint32_t tensor : on_devices) note.tensors.push_back({.number = tensor});
  lent_.clear();
  for (const SharedTensors::Tensor& tensor : note.tensors) lent_.insert(tensor.number);
  wire::Frame frame;
  if (!lent_.empty()) wire::Writer(frame).put(note);
  rendezvous().own().write_note(frame.body);
  return static_cast<std::uint32_t>(frame.body.size());
}

std::size_t Sender::bytes_for(std::uint32_t target) const {
  std::size_t bytes = 0;
  for (auto segments = segments_of(plan().index(), target); segments.current() != nullptr; segments.advance())
    bytes += segments.current()->bytes();
  return bytes;
}

bool Sender::start(Time deadline) {
  // Receivers are looked at in any case, so that one's refusal is not missed behind a sender that is absent.
  const bool senders_are_ready = rendezvous().wait_until_ready(rendezvous().senders(), deadline);
  if (!rendezvous().wait_until_ready(rendezvous().receivers(), deadline) || !senders_are_ready) return false;
  exports_ = rendezvous().io() != nullptr
                 ? std::make_shared<Exports>(rendezvous(), plan().index(), layouts_, ring_bytes())
                 : nullptr;
  open_lanes();
  if (rendezvous().peers().spans_hosts) {
    Status status = rendezvous().own().status(rendezvous().round()).load();
    status.version = rendezvous().latest_version();
    status.has_started = true;
    rendezvous().announce(status, exports_);
  }
  return true;
}

void Sender::open_lanes() {
  for (LaneState& lane : lanes_) lane.readers.clear();
  std::vector<bool> is_held(lanes_.size(), true);  // what was last sent, by all of a lane's receivers
  for (const Peer& receiver : rendezvous().receivers()) {
    if (receiver.is_external) continue;
    const bool borrows = !lent_.empty() && receiver.memory && receiver.memory->borrows(plan().index());
    const std::size_t index = receiver.target + (borrows ? layouts_ : 0);
    if (receiver.memory) lanes_[index].readers.emplace_back(&receiver);
    if (rendezvous().status_of(receiver).baseline != lanes_[index].last_sent_in) is_held[index] = false;
  }
  for (std::uint32_t index = 0; index < (lent_.empty() ? layouts_ : lanes_.size()); ++index) {
    LaneState& lane = lanes_[index];
    const bool is_read = !lane.readers.empty() || is_exported(index);
    lane.keeps_copy = deltas_ && index < layouts_;
    lane.sends_delta = lane.keeps_copy && lane.last_sent_in != RoundId{} && is_held[index];
    // No receiver has this round as its baseline unless it got all of it.
    if (is_read) lane.last_sent_in = rendezvous().round();
    add_lane(plan().index(), index % layouts_,
             is_read ? rendezvous().own().rings() + (index * ring_bytes()) : nullptr);
  }
}

bool Sender::has_borrowers() const {
  return std::ranges::any_of(std::span(lanes_).subspan(layouts_),
                             [](const LaneState& lane) { return !lane.readers.empty(); });
}

bool Sender::receivers_hold_last_push() const {
  return last_finished_ != RoundId{} &&
         std::ranges::all_of(rendezvous().receivers(), [this](const Peer& peer) {
           return rendezvous().status_of(peer).baseline == last_finished_;
         });
}

bool Sender::finish(Time deadline) {
  if (!rendezvous().wait_until_ended(rendezvous().receivers(), deadline)) return false;
  if (IoLoop* io = rendezvous().io()) io->end_round();
  for (const Peer& receiver : rendezvous().receivers()) {
    if (rendezvous().status_of(receiver).stage != Stage::kDone)
      throw Rendezvous::failure_of(receiver, rendezvous().status_of(receiver, true));
  }
  last_finished_ = rendezvous().round();
  return true;
}

CopyEngine::Way Sender::way_of(std::size_t lane, std::uint32_t tensor) const {
  return lane >= layouts_ && lent_.contains(tensor) ? Way::kNone : Way::kRing;
}

std::uint64_t Sender::limit_of(std::size_t lane) const {
  // With no reader left, this still keeps its own threads out of each other's places.
  std::uint64_t freed = rendezvous().own().position(lane).load();
  if (is_exported(lane)) freed = std::min(freed, exports_->freed(lane));
  for (const Reader& reader : lanes_[lane].readers) {
    if (reader.has_left) continue;
    freed = std::min(freed, reader.peer->memory->position(plan().index()).load(std::memory_order_acquire));
  }
  return freed + ring_bytes();
}

std::size_t Sender::work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) {
  const layout::Segment& segment = job.segment;
  LaneState& state = lanes_[lane];
  const std::byte* run =
      cast_of(segment).changes() ? nullptr : run_of(shards_of(segment.tensor), segment, true);
  const bool skips_ring =
      state.readers.empty() && !state.keeps_copy && !steady()[segment.tensor].empty() && run != nullptr;
  const std::optional<std::size_t> delta = skips_ring ? std::nullopt : stage(state, job, run, scratch);
  const std::size_t bytes = delta.value_or(segment.bytes());
  if (is_exported(lane)) {
    exports_->post(lane,
                   {.start = job.start,
                    .end = job.end,
                    .bytes = static_cast<std::uint32_t>(bytes),
                    .source = static_cast<std::uint16_t>(plan().index()),
                    .kind = delta ? Message::Kind::kDelta : Message::Kind::kSegment},
                   skips_ring ? run : job.place + SegmentHeader::kBytes);
  }
  return bytes;
}

std::optional<std::size_t> Sender::stage(LaneState& lane, const Job& job, const std::byte* run,
                                         std::vector<std::byte>& scratch) const {
  const layout::Segment& segment = job.segment;
  const std::span body(job.place + SegmentHeader::kBytes, segment.bytes());
  if (run == nullptr) {
    if (lane.sends_delta) scratch.resize(body.size());
    std::byte* place = lane.sends_delta ? scratch.data() : body.data();
    memory::copy(packed(segment, place), part_of(shards_of(segment.tensor), segment, true),
                 {.cast = cast_of(segment)});
    run = place;
  }
  std::optional<std::size_t> delta;
  if (lane.sends_delta) {
    delta = memory::make_delta(body, std::span(lane.last_sent).subspan(job.earlier, body.size()),
                               {run, body.size()}, segment.target_kind->item_size);
  }
  if (!delta && run != body.data()) std::memcpy(body.data(), run, body.size());
  if (lane.keeps_copy && !lane.sends_delta)
    std::memcpy(&lane.last_sent[job.earlier], body.data(), body.size());
  const SegmentHeader header{.delta_bytes = delta.value_or(0),
                             .form = delta ? SegmentHeader::Form::kDelta : SegmentHeader::Form::kWhole};
  std::memcpy(job.place, &header, sizeof header);
  return delta;
}

void Sender::wake_readers_of_position(std::size_t lane) const {
  for (const Reader& reader : lanes_[lane].readers) reader.peer->memory->ring();
  if (!is_exported(lane)) return;
  // Beyond that, the I/O thread sends while this one casts or packs what follows.
  if (rendezvous().own().position(lane).load() <= limits::kIoBudget) {
    rendezvous().io()->send_now();
  } else {
    rendezvous().io()->wake();
  }
}

// The other receivers still get their weights.
void Sender::check_peers(std::size_t lane, bool look_for_death) {
  for (Reader& reader : lanes_[lane].readers) {
    if (reader.has_left || rendezvous().status_of(*reader.peer, look_for_death).stage == Stage::kReady)
      continue;
    reader.has_left = true;
    rendezvous().own().ring();
  }
}

}  // namespace shoal::transfer
