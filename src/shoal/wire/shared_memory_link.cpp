#include "shoal/wire/shared_memory_link.h"

#include <array>

#include "shoal/base/error.h"

namespace shoal::wire {
namespace {

using Rings = std::array<ByteRing, 2>;

}  // namespace

class SharedMemoryLink::PeerLease final : public Borrowed {
 public:
  PeerLease(SharedMemoryLink& link, const BlobRef& ref)
      : Borrowed(link.shared_from_this(), ref, link.arena_, ref.extent), region_(link.region_.get()) {
    if (region_ != nullptr) region_->hold(extent());
  }
  ~PeerLease() override {
    if (region_ != nullptr) region_->release(extent());
  }

 private:
  memory::PeerRegion* region_;
};

sys::Fd SharedMemoryLink::create_memory() { return sys::reserved_file("shoal-link", sizeof(Rings)); }

SharedMemoryLink::SharedMemoryLink(const sys::Fd& memory, End end, std::uint32_t worker, Bell peer,
                                   std::shared_ptr<memory::ArenaFile> arena)
    : FramedLink(worker),
      memory_(memory, 0, sizeof(Rings)),
      outbound_(&memory_.as<Rings>()[end == End::kDriver ? 0 : 1]),
      inbound_(&memory_.as<Rings>()[end == End::kDriver ? 1 : 0]),
      peer_(std::move(peer)),
      arena_(std::move(arena)),
      region_(end == End::kDriver ? std::make_unique<memory::PeerRegion>(arena_, worker) : nullptr) {}

std::size_t SharedMemoryLink::write(std::string_view bytes, Urgency urgency) {
  // What waited here may have been urgent, and a full ring must be drained even by a busy peer.
  const bool was_backed_up = has_unsent();
  if (was_backed_up) urgency = Urgency::kNow;
  std::size_t written = outbound_->write(bytes);
  if (written < bytes.size()) {
    note_backed_up();
    outbound_->ask_for_room();
    urgency = Urgency::kNow;
    written += outbound_->write(bytes.substr(written));
  }
  // With a full ring, the frames that filled it may not have woken anyone.
  if (written > 0 || !was_backed_up) peer_.ring(urgency);
  return written;
}

bool SharedMemoryLink::read_into(std::string& buffer) {
  if (!inbound_->read_into(buffer)) return false;
  if (inbound_->take_request_for_room()) peer_.ring(Urgency::kNow);
  return true;
}

BlobRef SharedMemoryLink::describe(const memory::Blob& blob) {
  invariant(blob.lease() && &blob.lease()->file() == arena_.get(), "attachments are in this host's arena");
  return {.extent = blob.lease()->extent(), .is_here = static_cast<std::uint8_t>(blob.is_here())};
}

memory::Blob SharedMemoryLink::borrow(const BlobRef& ref) {
  return memory::Blob(std::make_shared<PeerLease>(*this, ref));
}

void SharedMemoryLink::close() {
  FramedLink::close();
  if (region_) region_->owner_died();
}

}  // namespace shoal::wire
