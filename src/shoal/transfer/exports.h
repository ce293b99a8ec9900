#pragma once

#include <map>
#include <mutex>

#include "shoal/transfer/rendezvous.h"

namespace shoal::transfer {

// What a sender's lanes owe to other hosts. Receivers of one layout on one host share a flow, which goes
// to one of them, or is forwarded to the first by another host. If that one leaves, the flow goes on to the
// next, from where the slowest had got to.
class Exports final : public IoHandler {
 public:
  // Once every receiver is ready.
  Exports(const Rendezvous& rendezvous, std::uint32_t source, std::size_t lanes, std::size_t ring_bytes);

  // For the copy engine's threads, in any order. It goes once the lane's position has passed it. The body, in
  // the ring or in a tensor, must stay until freed() has passed it too.
  void post(std::size_t lane, const Message& message, const std::byte* body);
  // The position before which no other host needs anything more.
  [[nodiscard]] std::uint64_t freed(std::size_t lane) const { return lanes_[lane].freed.load(); }
  [[nodiscard]] bool has_readers(std::size_t lane) const { return !lanes_[lane].flows.empty(); }

  void load() override;
  std::byte* place_for(std::size_t peer, const Message& message) override;
  void take(std::size_t peer, const Message& message) override;

 private:
  struct Flow {
    std::vector<std::size_t> readers{};  // in the order in which they carry it
    std::size_t carrier = 0;
    bool is_forwarded = false;
    std::uint64_t sent = 0;  // up to here the kernel has it
    std::uint64_t loaded = 0;
  };

  struct Lane {
    std::deque<Flow> flows;
    std::atomic<std::uint64_t> freed = 0;
    std::mutex mutex;
    std::map<std::uint64_t, std::pair<Message, const std::byte*>> posted;  // by start
  };

  struct Reader {
    std::uint64_t read = 0;
    bool has_left = false;
    Flow* flow = nullptr;
  };

  // Returns the position from which the flow may still need the lane.
  std::uint64_t load(std::size_t index, Flow& flow);

  const Rendezvous& rendezvous_;
  std::size_t ring_bytes_;
  std::vector<Reader> readers_;  // by receiver
  std::vector<Lane> lanes_;
};

}  // namespace shoal::transfer
