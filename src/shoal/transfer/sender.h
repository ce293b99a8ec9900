#pragma once

#include <unordered_set>

#include "shoal/transfer/copy_engine.h"
#include "shoal/transfer/exports.h"

namespace shoal::transfer {

// A source's end. A push is begin(), offer(), start(), move() and finish(), with a tensor bound before it is
// offered or moved.
//
// Each layout has a lane with every tensor. While the sender lends any, each has a second lane with only the
// rest, for the receivers that borrow.
class Sender final : public CopyEngine {
 public:
  struct Offer {
    std::uint64_t version = 0;
    std::uint64_t named = 0;
    std::vector<std::uint32_t> on_devices{};  // tensors that the caller lends
    std::string about_devices{};
  };

  // With `deltas` it keeps a copy of all that it sends, and lends nothing from host memory.
  Sender(std::shared_ptr<const layout::Reshard> plan, bool deltas, std::size_t ring_bytes = 0);

  // It also offers to lend the steady tensors that are in shared memory.
  void offer(Offer offer);
  // Waits until every end is ready.
  bool start(Time deadline);
  // After start(): whether any receiver reads its tensors in place.
  [[nodiscard]] bool has_borrowers() const;
  // After start(): whether every receiver still has the last push as it got it.
  [[nodiscard]] bool receivers_hold_last_push() const;
  // Waits until every receiver has all. Throws a PeerFailure if one has not.
  bool finish(Time deadline);

 private:
  struct Reader {
    explicit Reader(const Peer* its_peer) : peer(its_peer) {}
    const Peer* peer;
    bool has_left = false;
  };

  struct LaneState {
    std::vector<Reader> readers{};  // on this host
    std::vector<std::byte> last_sent{};
    RoundId last_sent_in{};
    bool keeps_copy = false;
    bool sends_delta = false;
  };

  void on_new_peers_or_arrays() override { may_have_shared_ = true; }
  [[nodiscard]] Way way_of(std::size_t lane, std::uint32_t tensor) const override;
  [[nodiscard]] std::uint64_t limit_of(std::size_t lane) const override;
  std::size_t work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) override;
  void wake_readers_of_position(std::size_t lane) const override;
  void check_peers(std::size_t lane, bool look_for_death) override;

  // Returns its size.
  std::uint32_t write_note(const std::vector<std::uint32_t>& on_devices, std::string about_devices);
  void open_lanes();
  [[nodiscard]] bool is_exported(std::size_t lane) const {
    return exports_ && lane < layouts_ && exports_->has_readers(lane);
  }
  // Returns the size of the delta, if that is what it wrote. `run` is null if the source needs packing or a
  // cast.
  std::optional<std::size_t> stage(LaneState& lane, const Job& job, const std::byte* run,
                                   std::vector<std::byte>& scratch) const;
  [[nodiscard]] std::size_t bytes_for(std::uint32_t target) const;

  bool deltas_;
  std::uint32_t layouts_;
  std::size_t own_tensors_;
  std::vector<LaneState> lanes_;
  bool may_have_shared_ = true;  // finding out takes long
  std::unordered_set<std::uint32_t> lent_;
  RoundId last_finished_;
  std::shared_ptr<Exports> exports_;
};

}  // namespace shoal::transfer
