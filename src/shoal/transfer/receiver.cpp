#include "shoal/transfer/receiver.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/text.h"
#include "shoal/memory/delta.h"
#include "shoal/wire/codec.h"

namespace shoal::transfer {

Receiver::Receiver(std::shared_ptr<const layout::Reshard> plan, std::size_t ring_bytes)
    : CopyEngine(std::move(plan), ring_bytes), mapped_(this->plan().holdings().sources.size()) {}

void Receiver::reach_other_hosts() {
  imports_.reset();
  const std::vector<Peer>& senders = rendezvous().senders();
  if (std::ranges::all_of(senders, [](const Peer& peer) { return !peer.connection; })) return;
  std::vector<layout::Segments> walks;
  walks.reserve(senders.size());
  for (std::uint32_t source = 0; source < senders.size(); ++source)
    walks.push_back(segments_of(source, plan().index()));
  imports_ = std::make_shared<Imports>(rendezvous(), plan().index(), std::move(walks), ring_bytes());
  rendezvous().start_io(senders, imports_);
}

bool Receiver::wait_for_offers(Time deadline) {
  const std::vector<Peer>& senders = rendezvous().senders();
  if (senders.size() != mapped_.size()) throw BadInput("a push lacks some of its planned senders");
  if (!rendezvous().wait_until_ready(senders, deadline)) return false;
  about_devices_.clear();
  borrows_ = !rendezvous().spans_hosts();
  if (!borrows_) return true;
  for (std::size_t source = 0; source < senders.size(); ++source) {
    const Peer& sender = senders[source];
    wire::Frame frame;
    frame.body = sender.memory->note(rendezvous().status_of(sender).note_bytes);
    // One that has given up may already be writing its next note. This end is not ready, so nobody has
    // written.
    if (const Status status = rendezvous().status_of(sender); status.stage != Stage::kReady)
      throw PeerFailure(Rendezvous::failure_of(sender, status).what(), true);
    SharedTensors note;
    wire::Reader(frame).get(note);
    about_devices_.push_back(std::move(note.about_devices));
    try {
      mapped_[source].take(sender.memory->address().pid, note);
    } catch (const Error&) {
      borrows_ = false;  // it comes through the rings instead
    }
  }
  return true;
}

void Receiver::accept(std::uint64_t version, bool untouched, bool borrows_from_devices) {
  for (std::size_t source = 0; source < mapped_.size(); ++source)
    rendezvous().own().position(source).store(0);
  if (imports_) imports_->prepare();
  // Senders on different hosts learn each other's versions this way.
  if (rendezvous().spans_hosts()) version = std::max(version, rendezvous().latest_version());
  status_ = {.baseline = untouched ? baseline_ : RoundId{},
             .version = version,
             .stage = Stage::kReady,
             .borrows = borrows_ && borrows_from_devices};
  rendezvous().announce(status_);
}

bool Receiver::start(Time deadline) {
  if (!rendezvous().wait_until_ready(rendezvous().receivers(), deadline)) {
    // A sender that has ended while a receiver is still absent has given up, so waiting is of no use.
    for (const Peer& sender : rendezvous().senders()) {
      const Status status = rendezvous().status_of(sender, true);
      if (status.has_ended() && !rendezvous().wait_until_ready(rendezvous().receivers(), deadline))
        throw PeerFailure(Rendezvous::failure_of(sender, status).what(), true);
    }
    return false;
  }
  if (rendezvous().spans_hosts() && !rendezvous().wait_until_senders_start(deadline)) return false;
  borrows_ = rendezvous().all_borrow();
  baseline_ = {};
  for (std::uint32_t source = 0; source < mapped_.size(); ++source) {
    const auto& memory = rendezvous().senders()[source].memory;
    add_lane(source, plan().index(),
             memory ? memory->rings() + (plan().index() * ring_bytes()) : imports_->ring(source));
  }
  if (imports_) imports_->open(bound());
  return true;
}

void Receiver::finish() {
  invariant(next_tensor() == kNoTensor, "a push is finished only when all has moved");
  // A sender that stopped waiting may have changed its tensors while they were read.
  for (std::size_t source = 0; source < mapped_.size() && borrows_; ++source) {
    if (!mapped_[source].empty()) check_peers(source, false);
  }
  baseline_ = rendezvous().round();
  status_.stage = Stage::kDone;
  rendezvous().announce(status_);
  rendezvous().stop_io();
}

bool Receiver::reads_in_place() const {
  return borrows_ && std::ranges::none_of(mapped_, &PeerMappings::empty);
}

CopyEngine::Way Receiver::way_of(std::size_t lane, std::uint32_t tensor) const {
  const Shards* lent = borrows_ ? mapped_[lane].find(tensor) : nullptr;
  if (lent == nullptr) return Way::kRing;
  return lent->empty() ? Way::kNone : Way::kMapped;
}

std::uint64_t Receiver::limit_of(std::size_t lane) const {
  const auto& memory = rendezvous().senders()[lane].memory;
  return memory ? memory->position(plan().index()).load(std::memory_order_acquire) : imports_->arrived(lane);
}

std::size_t Receiver::work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) {
  const layout::Segment& segment = job.segment;
  const memory::Array target = part_of(bound()[segment.tensor], segment, false);
  if (job.place == nullptr) {
    memory::copy(target, part_of(*mapped_[lane].find(segment.tensor), segment, true),
                 {.cast = cast_of(segment), .cold_target = true});
    return segment.bytes();
  }
  SegmentHeader header{};
  std::memcpy(&header, job.place, sizeof header);
  std::byte* body = job.place + SegmentHeader::kBytes;
  const bool is_imported = !rendezvous().senders()[lane].memory;
  if (is_imported && header.form != SegmentHeader::Form::kDelta && header.delta_bytes != segment.bytes())
    throw Error(concat(rendezvous().senders()[lane].label, " sent a segment that is not as it was planned"));
  if (header.form == SegmentHeader::Form::kInTensor) return segment.bytes();
  if (header.form == SegmentHeader::Form::kWhole) {
    memory::copy(target, packed(segment, body), {.cold_target = true});
    return segment.bytes();
  }
  const std::span delta(body, std::min<std::size_t>(header.delta_bytes, segment.bytes()));
  if (target.is_packed()) {
    memory::apply_delta({target.data, segment.bytes()}, delta, target.item_size);
  } else if (!delta.empty()) {
    scratch.resize(segment.bytes());
    memory::copy(packed(segment, scratch.data()), target);
    memory::apply_delta(scratch, delta, target.item_size);
    memory::copy(target, packed(segment, scratch.data()));
  }
  return delta.size();
}

void Receiver::wake_readers_of_position(std::size_t lane) const {
  if (const auto& memory = rendezvous().senders()[lane].memory) {
    if (!borrows_ || mapped_[lane].empty() || limit_of(lane) > 0) memory->ring();
  } else if (imports_->owes_position(lane)) {
    rendezvous().wake_io();
  }
}

void Receiver::check_peers(std::size_t lane, bool look_for_death) {
  const Peer& sender = rendezvous().senders()[lane];
  if (const Status status = rendezvous().status_of(sender, look_for_death); status.stage != Stage::kReady)
    throw PeerFailure(Rendezvous::failure_of(sender, status).what(), false);
}

}  // namespace shoal::transfer
