#pragma once

#include <unordered_set>

#include "shoal/transfer/copy_engine.h"
#include "shoal/transfer/exports.h"

namespace shoal::transfer {

// A source's end. A push is begin(), offer(), start(), move() and finish(), with bind() before a tensor is
// offered or moved.
class Sender final : public CopyEngine {
 public:
  // With `deltas` it keeps a copy of all that it sends, and lends nothing from host memory.
  Sender(std::shared_ptr<const layout::Reshard> plan, bool deltas, std::size_t ring_bytes = 0);

  // Offers to lend the bound tensors that are in shared memory, and those that the caller has on devices.
  void offer(std::uint64_t version, const std::vector<std::uint32_t>& on_devices, std::string about_devices);
  // Waits until every end is ready.
  bool start(Time deadline);
  // Waits until every receiver has all. Throws a PeerFailure if one has not.
  bool finish(Time deadline);

 private:
  struct Reader {
    explicit Reader(const Peer* its_peer) : peer(its_peer) {}
    const Peer* peer;
    bool has_left = false;
  };

  struct Layout {
    std::vector<Reader> readers{};  // on this host
    std::vector<std::byte> last_sent{};
    RoundId last_sent_in{};
    bool keeps_copy = false;
    bool sends_delta = false;
  };

  void reach_other_hosts() override;
  [[nodiscard]] Way way_of(std::size_t lane, std::uint32_t tensor) const override;
  [[nodiscard]] std::uint64_t limit_of(std::size_t lane) const override;
  std::size_t work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) override;
  void wake_readers_of_position(std::size_t lane) const override;
  void check_peers(std::size_t lane, bool look_for_death) override;

  [[nodiscard]] bool is_exported(std::size_t lane) const { return exports_ && exports_->has_readers(lane); }
  // Returns the size of the delta, if that is what it wrote.
  static std::optional<std::size_t> stage(Layout& layout, const Job& job, const memory::Array& source,
                                          std::vector<std::byte>& scratch);
  [[nodiscard]] std::size_t bytes_for(std::uint32_t target) const;

  bool deltas_;
  std::vector<Layout> layouts_;
  std::unordered_set<std::uint32_t> lent_;
  std::vector<bool> is_steady_;  // by tensor: it stays valid until the push ends
  std::shared_ptr<Exports> exports_;
};

}  // namespace shoal::transfer
