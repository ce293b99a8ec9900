// Evidence that targets hold what their sources hold, which each end gathers from its own tensors.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "shoal/layout/segments.h"
#include "shoal/transfer/peer_mappings.h"
#include "shoal/transfer/rendezvous.h"

namespace shoal::transfer {

// A few elements of each of an end's lanes. The other end of a lane picks the same ones.
class SpotCheck {
 public:
  struct Spot {
    std::uint32_t tensor;
    std::uint32_t shard;
    layout::Sizes index;  // in this end's shard
    std::uint32_t slot;   // its lane's spots have consecutive ones
    memory::Cast cast;
  };

  struct Mismatch {
    std::uint32_t tensor;
    std::uint32_t source;
  };

  SpotCheck(std::shared_ptr<const layout::Reshard> plan, layout::Reshard::Side side);

  // Of a source's digests.
  static SampleLayout sample_layout(const layout::Holdings& holdings);

  // In the order of their tensors.
  [[nodiscard]] const std::vector<Spot>& spots() const { return spots_; }

  // Forgets all that was read, and reads the tensors that have shards here. Spots left unread are not
  // compared.
  void begin(const std::vector<Shards>& tensors);
  void read(std::uint32_t tensor, const Shards& shards);
  // For a caller that has fetched these spots' elements itself, into one contiguous array.
  void put(const std::vector<std::size_t>& spots, const memory::Array& elements);

  // A source's. Every source's has the same size.
  [[nodiscard]] std::string_view digests() const;
  // A target's, given what starts with each source's digests for it.
  [[nodiscard]] std::optional<Mismatch> compare(const std::vector<std::string>& by_source) const;
  [[nodiscard]] std::size_t bytes_of_a_source() const { return per_lane_ * sizeof(std::uint32_t); }

 private:
  void pick(std::uint32_t source, std::uint32_t target, std::uint32_t lane);
  void read(const Spot& spot, const Shards& shards);
  void note(const Spot& spot, const std::byte* element, std::size_t size);

  std::shared_ptr<const layout::Reshard> plan_;
  bool is_source_;
  std::size_t per_lane_;
  std::vector<Spot> spots_;
  std::vector<std::uint32_t> digests_;  // by slot; zero is unread
};

// Every element of an end's lanes, as a checksum for each lane and tensor.
class Checksums {
 public:
  using Sums = std::vector<std::pair<std::uint32_t, std::uint64_t>>;

  Checksums(std::shared_ptr<const layout::Reshard> plan, layout::Reshard::Side side);

  // In the order of the tensors.
  void add(std::uint32_t tensor, const Shards& shards);
  // By target for a source, and by source for a target.
  [[nodiscard]] const std::vector<Sums>& sums() const { return sums_; }

 private:
  std::shared_ptr<const layout::Reshard> plan_;
  bool is_source_;
  std::vector<layout::Segments> walks_;
  std::vector<Sums> sums_;
  std::vector<std::byte> scratch_;
};

}  // namespace shoal::transfer
