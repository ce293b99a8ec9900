#pragma once

#include <optional>

#include "shoal/layout/segments.h"
#include "shoal/transfer/peer_mappings.h"
#include "shoal/transfer/rendezvous.h"

namespace shoal::transfer {

// A receiver's lanes from other hosts, in one push. Its *locals* are this host's receivers of its layout,
// itself included. Whichever gets a lane's flow writes it into a ring in the first one's memory, which all of
// them read, and which outlives its owner. A receiver that is alone reads from the socket straight into its
// tensors. In a chain, the first of them also forwards each segment as soon as it is whole.
class Imports final : public IoHandler {
 public:
  // Before this end says that it is ready. `walks` has each source's segments.
  Imports(const Rendezvous& rendezvous, std::uint32_t target, std::vector<layout::Segments> walks,
          std::size_t ring_bytes);

  [[nodiscard]] bool owns_rings() const { return &store() == &rendezvous_.own(); }
  [[nodiscard]] bool hears_upstream() const { return hears_upstream_; }
  // From now on these tensors may be written. They and the list stay valid until the push ends.
  void open(const std::vector<Shards>& steady);

  [[nodiscard]] std::byte* ring(std::size_t source) const;
  [[nodiscard]] std::uint64_t arrived(std::size_t source) const;
  // Whether the sender should hear how far this end has read.
  [[nodiscard]] bool owes_position(std::size_t source) const;
  // Whether it has segments that the kernel has yet to take. The bell rings when that ends.
  [[nodiscard]] bool is_forwarding() const { return is_forwarding_; }

  void load() override;
  std::byte* place_for(std::size_t peer, const Message& message) override;
  void take(std::size_t peer, const Message& message) override;

 private:
  struct LocalReceiver {
    const Peer* peer;
    bool has_left = false;
  };

  struct Arriving {
    SegmentHeader::Form form;
    std::byte* body;
  };

  [[nodiscard]] const EndMemory& store() const { return *locals_.front().peer->memory; }
  [[nodiscard]] bool is_live(const std::shared_ptr<Connection>& neighbour) const;
  [[nodiscard]] bool is_listening(const std::shared_ptr<Connection>& downstream) const;
  void check_that_it_is_sound(std::size_t peer, const Message& message) const;
  void check_that_place_is_free(const Message& message);
  // Null if the next segment must go through the ring.
  [[nodiscard]] std::byte* place_in_tensor(const Message& message) const;
  // False until that sender has started, since it would not hear.
  [[nodiscard]] bool ask_for_the_rest(std::size_t source) const;
  // The position before which this end no longer needs the ring.
  [[nodiscard]] std::uint64_t freed(std::size_t source) const;

  const Rendezvous& rendezvous_;
  std::size_t ring_bytes_;
  std::vector<LocalReceiver> locals_;
  std::vector<layout::Segments> walks_;
  std::vector<std::atomic<std::uint64_t>> told_;   // by source
  std::vector<std::optional<Arriving>> arriving_;  // by connection; nothing if the host has it already
  std::atomic<const std::vector<Shards>*> steady_ = nullptr;
  bool has_news_ = false;
  bool hears_upstream_;
  std::vector<std::size_t> to_ask_;  // sources that must take over from the host upstream
  std::atomic<bool> is_forwarding_ = false;
};

}  // namespace shoal::transfer
