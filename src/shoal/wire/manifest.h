// One call's N results may feed M ranks. Lending each to each would cost their lender N x M references, so
// it writes their addresses once, into a manifest in its host's arena, and lends each rank only that.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "shoal/memory/allocator.h"

namespace shoal::wire {

using Blobs = std::vector<memory::Blob>;

// The lender's side. Its bytes are the list, and it holds the blobs that are listed. Thread-safe.
class Manifest final : public memory::Lease, public std::enable_shared_from_this<Manifest> {
 public:
  Manifest(memory::Blob list, Blobs parts);

  [[nodiscard]] const Blobs& parts() const { return parts_; }
  // Whatever the ranges, this brings the first block of every part, once for all who ask.
  void fetch(memory::Ranges ranges, memory::Fetched done) const override;

 private:
  void note_fetched(const std::string& trouble) const;

  memory::Blob list_;
  Blobs parts_;
  mutable std::mutex mutex_;
  mutable std::vector<memory::Fetched> waiters_;
  mutable std::size_t missing_ = 0;
  mutable std::string trouble_;
  mutable bool has_starts_ = false;
};

// Puts a manifest in the place of each long list, if there is room for it.
void make_manifests(memory::Allocator& allocator, std::vector<Blobs>& lists);
// Undoes that, for another host.
void expand_manifests(std::vector<Blobs>& lists);

// The borrower's side: puts the parts back in the place of each manifest, and returns the manifests. When
// one of those is dropped, the parts that are still in use are borrowed singly, and the rest are let go.
[[nodiscard]] Blobs open_manifests(std::vector<Blobs>& lists);

}  // namespace shoal::wire
