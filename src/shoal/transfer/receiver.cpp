#include "shoal/transfer/receiver.h"

#include <algorithm>
#include <cstring>
#include <ranges>

#include "shoal/base/text.h"
#include "shoal/memory/bulk_copy.h"
#include "shoal/memory/delta.h"
#include "shoal/wire/codec.h"

namespace shoal::transfer {

Receiver::Receiver(std::shared_ptr<const layout::Reshard> plan, std::size_t ring_bytes)
    : CopyEngine(std::move(plan), ring_bytes), mapped_(this->plan().holdings().sources.size()) {}

bool Receiver::wait_for_offers(Time deadline) {
  if (rendezvous().senders().size() != mapped_.size())
    throw BadInput("a push lacks some of its planned senders");
  if (!rendezvous().wait_until_ready(rendezvous().senders(), deadline)) return false;
  if (!rendezvous().wait_for_upstream(deadline)) {
    for (const Peer& sender : rendezvous().senders()) refuse_unless_ready(sender, true);
    return false;
  }
  about_devices_.assign(mapped_.size(), "");
  for (std::size_t source = 0; source < mapped_.size(); ++source)
    rendezvous().own().borrows(source) = read_note(source);
  return true;
}

// This end is not ready, so nobody has written.
void Receiver::refuse_unless_ready(const Peer& sender, bool look_for_death) const {
  if (const Status status = rendezvous().status_of(sender, look_for_death); status.stage != Stage::kReady)
    throw PeerFailure(Rendezvous::failure_of(sender, status).what(), true);
}

bool Receiver::read_note(std::size_t source) {
  const Peer& sender = rendezvous().senders()[source];
  wire::Frame frame;
  if (sender.memory && !sender.is_external)
    frame.body = sender.memory->note(rendezvous().status_of(sender).note_bytes);
  refuse_unless_ready(sender, false);  // one that has given up may already be writing its next note
  if (frame.body.empty()) {
    mapped_[source] = {};
    return false;
  }
  SharedTensors note;
  wire::Reader(frame).get(note);
  about_devices_[source] = std::move(note.about_devices);
  try {
    mapped_[source].take(sender.memory->address().pid, note);
    return true;
  } catch (const Error&) {
    about_devices_[source].clear();
    return false;  // it comes through the ring instead
  }
}

void Receiver::check_named_version(std::uint64_t latest) const {
  const Peer& first = rendezvous().senders().front();
  const std::uint64_t named = rendezvous().named_version();
  const auto words = [](std::uint64_t version) {
    return version > 0 ? concat("version ", version) : "no version";
  };
  for (const Peer& sender : rendezvous().senders()) {
    if (const std::uint64_t its = rendezvous().status_of(sender).named; its != named)
      throw Error(
          concat(first.label, " gave this push ", words(named), ", and ", sender.label, " ", words(its)));
  }
  if (named > 0 && named <= latest)
    throw Error(concat("versions must rise, and ", words(named), " cannot follow ", words(latest)));
}

void Receiver::accept(std::uint64_t version, bool untouched, const std::vector<std::uint32_t>& declined) {
  // Senders on different hosts learn each other's versions this way.
  version = std::max(version, rendezvous().latest_version());
  check_named_version(version);
  for (std::size_t source = 0; source < mapped_.size(); ++source) rendezvous().own().position(source) = 0;
  for (const std::uint32_t source : declined) rendezvous().own().borrows(source) = false;
  status_ = {.baseline = untouched ? baseline_ : RoundId{}, .version = version, .stage = Stage::kReady};
  begin_imports();
  rendezvous().announce(status_, imports_);
}

void Receiver::begin_imports() {
  imports_.reset();
  const std::vector<Peer>& senders = rendezvous().senders();
  const auto is_imported = [](const Peer& sender) { return sender.connection && !sender.is_external; };
  if (std::ranges::none_of(senders, is_imported)) return;
  std::vector<layout::Segments> walks;
  walks.reserve(senders.size());
  for (std::uint32_t source = 0; source < senders.size(); ++source)
    walks.push_back(segments_of(source, plan().index()));
  imports_ = std::make_shared<Imports>(rendezvous(), plan().index(), std::move(walks), ring_bytes());
  if (imports_->owns_rings()) reserve_rings(senders.size());
  status_.hears_upstream = imports_->hears_upstream();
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
  if (rendezvous().peers().spans_hosts && !rendezvous().wait_until_senders_start(deadline)) return false;
  baseline_ = {};
  for (std::uint32_t source = 0; source < mapped_.size(); ++source) {
    const Peer& sender = rendezvous().senders()[source];
    std::byte* ring = nullptr;
    if (!sender.is_external)
      ring =
          sender.memory ? sender.memory->rings() + (lane_in(source) * ring_bytes()) : imports_->ring(source);
    add_lane(source, plan().index(), ring);
  }
  if (imports_) imports_->open(steady());
  return true;
}

void Receiver::finish() {
  invariant(next_tensor() == kNoTensor, "a push is finished only when all has moved");
  // A lender that stopped waiting may have changed its tensors while they were read.
  for (std::size_t source = 0; source < mapped_.size(); ++source) {
    if (borrows_from(source)) check_peers(source, false);
  }
  // What the host downstream has not taken by then, it gets from the senders.
  const EndMemory& own = rendezvous().own();
  const Time deadline = Clock::now() + limits::kLastSend;
  for (auto rung = own.rung(); imports_ && imports_->is_forwarding() && Clock::now() < deadline;
       rung = own.rung())
    rendezvous().wait(rung, deadline);
  baseline_ = rendezvous().round();
  status_.stage = Stage::kDone;
  rendezvous().announce(status_);
}

bool Receiver::reads_in_place() const {
  return std::ranges::all_of(std::views::iota(std::size_t{0}, mapped_.size()),
                             [this](std::size_t source) { return borrows_from(source); });
}

std::size_t Receiver::lane_in(std::size_t source) const {
  return plan().index() + (borrows_from(source) ? plan().holdings().targets.size() : 0);
}

CopyEngine::Way Receiver::way_of(std::size_t lane, std::uint32_t tensor) const {
  const Shards* lent = borrows_from(lane) ? mapped_[lane].find(tensor) : nullptr;
  if (lent == nullptr) return Way::kRing;
  return lent->empty() ? Way::kNone : Way::kMapped;
}

std::uint64_t Receiver::limit_of(std::size_t lane) const {
  const auto& memory = rendezvous().senders()[lane].memory;
  return memory ? memory->position(lane_in(lane)).load(std::memory_order_acquire) : imports_->arrived(lane);
}

std::size_t Receiver::work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) {
  const layout::Segment& segment = job.segment;
  const Shards& shards = shards_of(segment.tensor);
  if (job.place == nullptr) {
    memory::copy(part_of(shards, segment, false), part_of(*mapped_[lane].find(segment.tensor), segment, true),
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
  std::byte* run = run_of(shards, segment, false);
  if (header.form == SegmentHeader::Form::kWhole) {
    if (run != nullptr) {
      memory::stream_copy(run, body, segment.bytes());
    } else {
      memory::copy(part_of(shards, segment, false), packed(segment, body), {.cold_target = true});
    }
    return segment.bytes();
  }
  const std::span delta(body, std::min<std::size_t>(header.delta_bytes, segment.bytes()));
  if (run != nullptr) {
    memory::apply_delta({run, segment.bytes()}, delta, segment.target_kind->item_size);
  } else if (!delta.empty()) {
    const memory::Array target = part_of(shards, segment, false);
    scratch.resize(segment.bytes());
    memory::copy(packed(segment, scratch.data()), target);
    memory::apply_delta(scratch, delta, target.item_size);
    memory::copy(target, packed(segment, scratch.data()));
  }
  return delta.size();
}

void Receiver::wake_readers_of_position(std::size_t lane) const {
  if (const auto& memory = rendezvous().senders()[lane].memory) {
    if (!borrows_from(lane) || limit_of(lane) > 0) memory->ring();
  } else if (imports_->owes_position(lane)) {
    rendezvous().io()->wake();
  }
}

void Receiver::check_peers(std::size_t lane, bool look_for_death) {
  const Peer& sender = rendezvous().senders()[lane];
  if (const Status status = rendezvous().status_of(sender, look_for_death); status.stage != Stage::kReady)
    throw PeerFailure(Rendezvous::failure_of(sender, status).what(), false);
}

}  // namespace shoal::transfer
