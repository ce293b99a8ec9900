#pragma once

#include <optional>

#include "shoal/layout/segments.h"
#include "shoal/transfer/peer_mappings.h"
#include "shoal/transfer/rendezvous.h"

namespace shoal::transfer {

// A receiver's lanes from other hosts. Its *locals* are this host's receivers of its layout, itself included.
// Whichever gets a lane's flow writes it into a ring in the first one's memory, which all of them read, and
// which outlives its owner. A receiver that is alone reads from the socket straight into its tensors.
class Imports final : public IoHandler {
 public:
  // `walks` has each source's segments.
  Imports(const Rendezvous& rendezvous, std::uint32_t target, std::vector<layout::Segments> walks,
          std::size_t ring_bytes);

  // Before this end says that it is ready.
  void prepare() const;
  // From now on these tensors may be written, and they stay valid until the push ends.
  void open(const std::vector<Shards>& steady);

  [[nodiscard]] std::byte* ring(std::size_t source) const;
  [[nodiscard]] std::uint64_t arrived(std::size_t source) const;
  // Whether the sender should hear how far this end has read.
  [[nodiscard]] bool owes_position(std::size_t source) const;

  void load() override;
  std::byte* place_for(std::size_t source, const Message& message) override;
  void take(std::size_t source, const Message& message) override;

 private:
  struct LocalReceiver {
    const Peer* peer;
    bool has_left = false;
  };

  struct Lane {
    std::atomic<std::uint64_t> told = 0;
    std::optional<SegmentHeader::Form> arriving;  // nothing, if the host has it already
  };

  [[nodiscard]] const EndMemory& store() const { return *locals_.front().peer->memory; }
  void check_that_place_is_free(std::size_t source, const Message& message);
  // Null if the next segment must go through the ring.
  std::byte* place_in_tensor(std::size_t source, const Message& message);

  const Rendezvous& rendezvous_;
  std::size_t ring_bytes_;
  std::vector<LocalReceiver> locals_;
  std::vector<layout::Segments> walks_;
  std::vector<Lane> lanes_;
  std::vector<Shards> steady_;
  std::atomic<bool> is_open_ = false;
};

}  // namespace shoal::transfer
