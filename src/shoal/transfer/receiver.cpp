#include "shoal/transfer/receiver.h"

#include <algorithm>
#include <cstring>

#include "shoal/base/text.h"
#include "shoal/memory/delta.h"
#include "shoal/wire/codec.h"

namespace shoal::transfer {

Receiver::Receiver(std::shared_ptr<const layout::Reshard> plan, std::size_t ring_bytes)
    : Pump(std::move(plan), ring_bytes), loans_(this->plan().holdings().sources.size()) {}

void Receiver::reach_other_hosts() {
  imports_.reset();
  const std::vector<Peer>& senders = meeting().senders();
  if (std::ranges::all_of(senders, [](const Peer& peer) { return !peer.connection; })) return;
  std::vector<layout::Segments> walks;
  walks.reserve(senders.size());
  for (std::uint32_t source = 0; source < senders.size(); ++source)
    walks.push_back(segments_of(source, plan().index()));
  imports_ = std::make_shared<Imports>(meeting(), plan().index(), std::move(walks), ring_bytes());
  meeting().hire_courier(senders, imports_);
}

bool Receiver::wait_for_offers(Time deadline) {
  const std::vector<Peer>& senders = meeting().senders();
  if (senders.size() != loans_.size()) throw BadInput("a push lacks some of its planned senders");
  if (!meeting().wait_until_ready(senders, deadline)) return false;
  about_devices_.clear();
  borrows_ = !meeting().spans_hosts();
  if (!borrows_) return true;
  for (std::size_t source = 0; source < senders.size(); ++source) {
    const Peer& sender = senders[source];
    wire::Frame frame;
    frame.body = sender.port->note(meeting().status_of(sender).note_bytes);
    // One that has given up may already be writing its next note. This end is not ready, so nobody has
    // written.
    if (const Status status = meeting().status_of(sender); status.stage != Stage::kReady)
      throw PeerFailure(Meeting::failure_of(sender, status).what(), true);
    LoanNote note;
    wire::Reader(frame).get(note);
    about_devices_.push_back(std::move(note.about_devices));
    try {
      loans_[source].take(sender.port->address().pid, note);
    } catch (const Error&) {
      borrows_ = false;  // it comes through the rings instead
    }
  }
  return true;
}

void Receiver::accept(std::uint64_t version, bool untouched, bool borrows_from_devices) {
  for (std::size_t source = 0; source < loans_.size(); ++source) meeting().own().position(source).store(0);
  if (imports_) imports_->prepare();
  // Senders on different hosts learn each other's versions this way.
  if (meeting().spans_hosts()) version = std::max(version, meeting().latest_version());
  status_ = {.baseline = untouched ? baseline_ : RoundId{},
             .version = version,
             .stage = Stage::kReady,
             .borrows = borrows_ && borrows_from_devices};
  meeting().announce(status_);
}

bool Receiver::start(Time deadline) {
  if (!meeting().wait_until_ready(meeting().receivers(), deadline)) {
    // A sender that has ended while a receiver is still absent has given up, so waiting is of no use.
    for (const Peer& sender : meeting().senders()) {
      const Status status = meeting().status_of(sender, true);
      if (status.has_ended() && !meeting().wait_until_ready(meeting().receivers(), deadline))
        throw PeerFailure(Meeting::failure_of(sender, status).what(), true);
    }
    return false;
  }
  if (meeting().spans_hosts() && !meeting().wait_until_senders_start(deadline)) return false;
  borrows_ = meeting().all_borrow();
  baseline_ = {};
  for (std::uint32_t source = 0; source < loans_.size(); ++source) {
    const auto& port = meeting().senders()[source].port;
    add_lane(source, plan().index(),
             port ? port->rings() + (plan().index() * ring_bytes()) : imports_->ring(source));
  }
  if (imports_) imports_->open(bound());
  return true;
}

void Receiver::finish() {
  invariant(next_tensor() == kNoTensor, "a push is finished only when all has moved");
  // A lender that stopped waiting may have changed its tensors while they were read.
  for (std::size_t source = 0; source < loans_.size() && borrows_; ++source) {
    const Peer& sender = meeting().senders()[source];
    if (const Status status = meeting().status_of(sender);
        !loans_[source].empty() && status.stage != Stage::kReady)
      throw PeerFailure(Meeting::failure_of(sender, status).what(), false);
  }
  baseline_ = meeting().round();
  status_.stage = Stage::kDone;
  meeting().announce(status_);
  meeting().part();
}

bool Receiver::reads_in_place() const { return borrows_ && std::ranges::none_of(loans_, &Loans::empty); }

Pump::Way Receiver::way_of(std::size_t lane, std::uint32_t tensor) const {
  const Shards* lent = borrows_ ? loans_[lane].find(tensor) : nullptr;
  if (lent == nullptr) return Way::kRing;
  return lent->empty() ? Way::kNone : Way::kLoan;
}

std::uint64_t Receiver::limit_of(std::size_t lane) const {
  const auto& port = meeting().senders()[lane].port;
  return port ? port->position(plan().index()).load(std::memory_order_acquire) : imports_->arrived(lane);
}

std::size_t Receiver::work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) {
  const layout::Segment& segment = job.segment;
  const memory::Array target = part_of(bound()[segment.tensor], segment, false);
  if (job.place == nullptr) {
    memory::copy(target, part_of(*loans_[lane].find(segment.tensor), segment, true),
                 {.cast = cast_of(segment), .cold_target = true});
    return segment.bytes();
  }
  Label label{};
  std::memcpy(&label, job.place, sizeof label);
  std::byte* body = job.place + Label::kBytes;
  const bool is_imported = !meeting().senders()[lane].port;
  if (is_imported && label.form != Label::Form::kDelta && label.delta_bytes != segment.bytes())
    throw Error(concat(meeting().senders()[lane].label, " sent a segment that is not as it was planned"));
  if (label.form == Label::Form::kInTensor) return segment.bytes();
  if (label.form == Label::Form::kWhole) {
    memory::copy(target, packed(segment, body), {.cold_target = true});
    return segment.bytes();
  }
  const std::span delta(body, std::min<std::size_t>(label.delta_bytes, segment.bytes()));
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
  if (const auto& port = meeting().senders()[lane].port) {
    if (!borrows_ || loans_[lane].empty() || limit_of(lane) > 0) port->ring();
  } else if (imports_->owes_position(lane)) {
    meeting().wake_courier();
  }
}

void Receiver::check_peers(std::size_t lane, bool look_for_death) {
  const Peer& sender = meeting().senders()[lane];
  if (const Status status = meeting().status_of(sender, look_for_death); status.stage != Stage::kReady)
    throw PeerFailure(Meeting::failure_of(sender, status).what(), false);
}

}  // namespace shoal::transfer
