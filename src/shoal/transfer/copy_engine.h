#pragma once

#include <deque>
#include <exception>
#include <limits>
#include <mutex>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/layout/segments.h"
#include "shoal/transfer/peer_mappings.h"
#include "shoal/transfer/rendezvous.h"

namespace shoal::transfer {

inline constexpr std::uint32_t kNoTensor = std::numeric_limits<std::uint32_t>::max();

// What a sender and a receiver have in common: threads that work through lanes of segments.
//
// A lane is what one source sends to one layout of targets, through a ring in the sender's memory that all of
// those targets read. Each segment has a place in the ring that both ends work out alike, so threads may fill
// and empty places in any order. Only the positions that the ends show each other advance in order.
//
// Its methods are for one thread at a time. Those that take a deadline return false at it, to be called
// again.
class CopyEngine : public Interface {
 public:
  // Before the first push, and again when a peer has been replaced.
  void meet(std::shared_ptr<const EndMemory> own, Peers peers);
  void begin(RoundId round);
  // By tensor, and empty for those that are bound one by one. It is for before this end is ready, and holds
  // for every push until the next call. The arrays must be valid from then until each push ends.
  void bind_steady(std::vector<Shards> tensors);
  [[nodiscard]] const std::vector<Shards>& steady() const { return steady_; }
  // For this push. The arrays must stay valid until they have moved.
  void bind(std::uint32_t tensor, Shards shards);
  // The first tensor that has yet to move, or kNoTensor.
  [[nodiscard]] std::uint32_t next_tensor() const;
  // Moves the tensors before `end`.
  bool move(std::uint32_t end, unsigned threads, Time deadline);

  // Peers on other hosts then see that this end has gone, even if something still holds it.
  void disconnect() const;

  // After meet().
  [[nodiscard]] Rendezvous& rendezvous() const { return *rendezvous_; }
  [[nodiscard]] std::uint64_t bytes_moved() const { return bytes_moved_; }

  // Throws BadInput if the shards are not as planned.
  [[nodiscard]] static memory::Array part_of(const Shards& shards, const layout::Segment& segment,
                                             bool of_source);
  // Where that part starts, if it is one run of bytes, and otherwise null. This allocates nothing.
  [[nodiscard]] static std::byte* run_of(const Shards& shards, const layout::Segment& segment,
                                         bool of_source);
  [[nodiscard]] static memory::Array packed(const layout::Segment& segment, std::byte* place);
  [[nodiscard]] static memory::Cast cast_of(const layout::Segment& segment);
  [[nodiscard]] const layout::Reshard& plan() const { return *plan_; }

 protected:
  enum class Way : std::uint8_t { kRing, kMapped, kNone };

  struct Job {
    layout::Segment segment;
    std::byte* place;     // null for a mapped tensor
    std::uint64_t start;  // the place's positions in the lane
    std::uint64_t end;
    std::size_t earlier;  // the bytes of the lane's segments before it
  };

  // `ring_bytes` is for tests; every end must give the same.
  CopyEngine(std::shared_ptr<const layout::Reshard> plan, std::size_t ring_bytes);

  // In the order of the lanes. One with no ring is idle.
  void add_lane(std::uint32_t source, std::uint32_t target, std::byte* ring);
  [[nodiscard]] layout::Segments segments_of(std::uint32_t source, std::uint32_t target) const;

  [[nodiscard]] std::size_t ring_bytes() const { return ring_bytes_; }
  [[nodiscard]] const Shards& shards_of(std::uint32_t tensor) const;
  // Makes sure of the memory for this many of its own rings.
  void reserve_rings(std::size_t count);

 private:
  struct Lane {
    layout::Segments segments;
    std::byte* ring;
    std::uint64_t claimed = 0;
    std::size_t claimed_bytes = 0;
    std::deque<std::pair<std::uint64_t, bool>> open{};  // each batch's end, and whether it is done
  };

  struct Batch {
    std::size_t lane = 0;
    std::vector<Job> jobs{};
    std::pair<std::uint64_t, bool>* entry = nullptr;
  };

  virtual void on_new_peers_or_arrays() {}
  [[nodiscard]] virtual Way way_of(std::size_t lane, std::uint32_t tensor) const = 0;
  // The position up to which this end may use the ring.
  [[nodiscard]] virtual std::uint64_t limit_of(std::size_t lane) const = 0;
  // Returns the bytes that travelled. Runs on many threads at once.
  virtual std::size_t work(std::size_t lane, const Job& job, std::vector<std::byte>& scratch) = 0;
  virtual void wake_readers_of_position(std::size_t lane) const = 0;
  // While the lane is stuck. May throw.
  virtual void check_peers(std::size_t lane, bool look_for_death) = 0;

  void skip_idle_tensors(std::size_t index);
  bool claim(std::uint32_t end, Batch& batch);
  void fill(std::size_t index, std::uint32_t end, Batch& batch);
  void finish(const Batch& batch, std::size_t bytes);
  // Returns when all is claimed, time is up, a thread has failed, or it has moved `enough`.
  void serve(std::uint32_t end, Time deadline, std::uint64_t enough) noexcept;
  void serve_or_throw(std::uint32_t end, Time deadline, std::uint64_t enough);

  std::shared_ptr<const layout::Reshard> plan_;
  std::size_t given_ring_bytes_;
  std::size_t ring_bytes_ = 0;
  std::size_t segment_bytes_ = 0;  // with its header
  std::size_t reserved_bytes_ = 0;
  std::vector<Shards> steady_;
  std::unordered_map<std::uint32_t, Shards> passing_;
  std::unique_ptr<Rendezvous> rendezvous_;
  std::mutex mutex_;  // over the rest, while threads run
  std::deque<Lane> lanes_;
  std::size_t next_lane_ = 0;
  std::uint64_t bytes_moved_ = 0;
  std::uint64_t bytes_covered_ = 0;
  Time next_check_;
  std::exception_ptr failure_;
};

}  // namespace shoal::transfer
