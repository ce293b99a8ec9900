#include "shoal/wire/shared_memory_link.h"

#include <array>
#include <cstring>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::wire {
namespace {

using Rings = std::array<ByteRing, 2>;

// The link's own frame: the loan numbered `call` is over.
constexpr std::uint16_t kLoanEnded = 0xffff;

template <class T>
void append_raw(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
T read_raw(const std::string& bytes, std::size_t offset) {
  T value{};
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// Drops a buffer's used front once that is its larger part, and the room that a burst left behind.
void compact(std::string& bytes, std::size_t& used) {
  if (used * 2 < bytes.size()) return;
  bytes.erase(0, std::exchange(used, 0));
  if (bytes.empty() && bytes.capacity() > 4 * limits::kRingBytes) bytes.shrink_to_fit();
}

}  // namespace

// In a ring, a frame is its header, one Loan for each attachment, and the body.
struct SharedMemoryLink::Header {
  std::uint16_t version;
  std::uint16_t type;
  std::uint32_t incarnation;
  std::uint32_t body_bytes;
  std::uint32_t attachments;
  std::uint64_t call;
  std::uint64_t parent;
};

// An empty extent hands back a blob that the receiver itself lent as `id`.
struct SharedMemoryLink::Loan {
  std::uint64_t id = 0;
  memory::Extent extent;
  std::uint64_t scarce = 0;
};

class SharedMemoryLink::BorrowedLease final : public memory::Lease {
 public:
  BorrowedLease(std::shared_ptr<SharedMemoryLink> link, const Loan& loan)
      : Lease(link->arena_, loan.extent, loan.scarce != 0), link_(std::move(link)), id_(loan.id) {
    if (link_->ward_) link_->ward_->hold(extent());
  }
  BorrowedLease(const BorrowedLease&) = delete;
  BorrowedLease& operator=(const BorrowedLease&) = delete;
  ~BorrowedLease() override {
    if (link_->ward_) link_->ward_->release(extent());
    Frame frame;
    frame.type = kLoanEnded;
    frame.call = id_;
    link_->send(frame, Urgency::kNow);
  }

  [[nodiscard]] const SharedMemoryLink* link() const { return link_.get(); }
  [[nodiscard]] std::uint64_t id() const { return id_; }

 private:
  std::shared_ptr<SharedMemoryLink> link_;
  std::uint64_t id_;
};

sys::Fd SharedMemoryLink::create_memory() {
  sys::Fd memory = sys::memory_file("shoal-link", sizeof(Rings));
  sys::reserve(memory, 0, sizeof(Rings));
  return memory;
}

SharedMemoryLink::SharedMemoryLink(const sys::Fd& memory, End end, std::uint32_t worker, Bell peer,
                                   std::shared_ptr<memory::ArenaFile> arena)
    : memory_(memory, 0, sizeof(Rings)),
      outbound_(&memory_.as<Rings>()[end == End::kDriver ? 0 : 1]),
      inbound_(&memory_.as<Rings>()[end == End::kDriver ? 1 : 0]),
      worker_(worker),
      peer_(std::move(peer)),
      arena_(std::move(arena)),
      ward_(end == End::kDriver ? std::make_unique<memory::Ward>(arena_, worker) : nullptr) {}

void SharedMemoryLink::send(const Frame& frame, Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  append_raw(backlog_, Header{.version = kVersion,
                              .type = frame.type,
                              .incarnation = worker_,
                              .body_bytes = static_cast<std::uint32_t>(frame.body.size()),
                              .attachments = static_cast<std::uint32_t>(frame.attachments.size()),
                              .call = frame.call,
                              .parent = frame.parent});
  for (const memory::Blob& blob : frame.attachments) append_raw(backlog_, lend(blob));
  backlog_ += frame.body;
  write_backlog(urgency);
}

void SharedMemoryLink::write_backlog(Urgency urgency) {
  const auto write = [this] {
    backlog_written_ += outbound_->write(std::string_view(backlog_).substr(backlog_written_));
    return backlog_written_ == backlog_.size();
  };
  const std::size_t written_before = backlog_written_;
  // What waited here may have been urgent, and a full ring must be drained even by a busy peer.
  const bool was_backed_up = backed_up_.load(std::memory_order_relaxed);
  if (was_backed_up) urgency = Urgency::kNow;
  if (!write()) {
    backed_up_.store(true);
    outbound_->ask_for_room();
    urgency = Urgency::kNow;
    write();
  }
  backed_up_.store(backlog_written_ < backlog_.size(), std::memory_order_release);
  // With a full ring, the frames that filled it may not have woken anyone.
  if (backlog_written_ > written_before || !was_backed_up) peer_.ring(urgency);
  compact(backlog_, backlog_written_);
}

std::optional<SharedMemoryLink::Header> SharedMemoryLink::whole_frame() const {
  const std::size_t waiting = received_.size() - received_taken_;
  if (waiting < sizeof(Header)) return std::nullopt;
  const auto header = read_raw<Header>(received_, received_taken_);
  if (header.version != kVersion) {
    throw Error(concat("the other end speaks version ", header.version, " of Shoal's protocol, and this end ",
                       kVersion, ". Install the same Shoal on both."));
  }
  const std::size_t size = sizeof(Header) + (header.attachments * sizeof(Loan)) + header.body_bytes;
  if (header.incarnation != worker_ || size > limits::kFrameBytes)
    throw Error("a frame has a damaged header");
  return waiting < size ? std::nullopt : std::optional(header);
}

bool SharedMemoryLink::read_more() {
  compact(received_, received_taken_);
  if (!inbound_->read_into(received_)) return false;
  if (inbound_->take_request_for_room()) peer_.ring(Urgency::kNow);
  return true;
}

bool SharedMemoryLink::receive(Frame& frame) {
  while (true) {
    const std::optional<Header> header = whole_frame();
    if (!header) {
      if (read_more()) continue;
      break;
    }
    received_taken_ += sizeof(Header);
    frame.attachments.clear();
    for (std::uint32_t i = 0; i < header->attachments; ++i, received_taken_ += sizeof(Loan)) {
      frame.attachments.push_back(borrow(read_raw<Loan>(received_, received_taken_)));
    }
    frame.body.assign(received_, received_taken_, header->body_bytes);
    received_taken_ += header->body_bytes;
    if (header->type == kLoanEnded) {
      end_loan(header->call);
      continue;
    }
    frame.type = header->type;
    frame.call = header->call;
    frame.parent = header->parent;
    return true;
  }
  if (backed_up_.load()) {
    const std::scoped_lock lock(mutex_);
    if (!closed_) write_backlog(Urgency::kNow);
  }
  return false;
}

SharedMemoryLink::Loan SharedMemoryLink::lend(const memory::Blob& blob) {
  invariant(blob.lease() && &blob.lease()->file() == arena_.get(), "attachments are in this run's arena");
  // Lending a blob back to its lender would make it depend on this process staying alive.
  const auto* borrowed = dynamic_cast<const BorrowedLease*>(blob.lease().get());
  if (borrowed != nullptr && borrowed->link() == this) return {.id = borrowed->id(), .extent = {}};
  lent_.emplace(++last_loan_, blob);
  return {.id = last_loan_, .extent = blob.lease()->extent(), .scarce = blob.lease()->scarce() ? 1U : 0U};
}

memory::Blob SharedMemoryLink::borrow(const Loan& loan) {
  if (loan.extent.size > 0) return memory::Blob(std::make_shared<BorrowedLease>(shared_from_this(), loan));
  const std::scoped_lock lock(mutex_);
  const auto found = lent_.find(loan.id);
  if (found == lent_.end()) throw Error("a frame hands back a blob that was never lent");
  return found->second;
}

void SharedMemoryLink::end_loan(std::uint64_t id) {
  memory::Blob dropped_after_unlocking;
  const std::scoped_lock lock(mutex_);
  if (auto loan = lent_.extract(id)) dropped_after_unlocking = std::move(loan.mapped());
}

void SharedMemoryLink::close() {
  std::unordered_map<std::uint64_t, memory::Blob> dropped_after_unlocking;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  dropped_after_unlocking.swap(lent_);
  if (ward_) ward_->owner_died();
}

}  // namespace shoal::wire
