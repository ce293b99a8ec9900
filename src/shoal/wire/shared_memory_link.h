#pragma once

#include <cstdint>
#include <memory>

#include "shoal/memory/arena_file.h"
#include "shoal/memory/peer_region.h"
#include "shoal/wire/bell.h"
#include "shoal/wire/byte_ring.h"
#include "shoal/wire/framed_link.h"

namespace shoal::wire {

// A link between two processes on one host: a ring each way, and the peer's bell. An attachment is an extent
// of the arena that both map.
class SharedMemoryLink final : public FramedLink {
 public:
  enum class End : std::uint8_t { kDriver, kWorker };

  static sys::Fd create_memory();
  // `worker` is the worker's incarnation, and the number of its region in the arena.
  SharedMemoryLink(const sys::Fd& memory, End end, std::uint32_t worker, Bell peer,
                   std::shared_ptr<memory::ArenaFile> arena);

  using FramedLink::send;
  // As with Urgency::kWhenAwaited, but the peer sleeps on until the batch is flushed.
  void send(const Frame& frame, WakeBatch& batch) {
    send(frame, Urgency::kNever);
    peer_.wake_with(batch);
  }
  void close() override;

 private:
  class PeerLease;

  std::size_t write(std::string_view bytes, Urgency urgency) override;
  bool read_into(std::string& buffer) override;
  BlobRef describe(const memory::Blob& blob) override;
  memory::Blob borrow(const BlobRef& ref) override;

  sys::Mapping memory_;
  ByteRing* outbound_;
  ByteRing* inbound_;
  Bell peer_;
  std::shared_ptr<memory::ArenaFile> arena_;
  std::unique_ptr<memory::PeerRegion> region_;  // the worker's region, at the driver's end
};

}  // namespace shoal::wire
