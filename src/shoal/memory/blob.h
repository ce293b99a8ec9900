#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/base/noncopyable.h"

namespace shoal::memory {

class ArenaFile;

// A page-aligned start and a length in the arena file.
struct Extent {
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// Parts of one blob, counted from its start.
using Ranges = std::vector<Extent>;
// Is told what went wrong, or nothing. It may be called on any thread, and must not wait.
using Fetched = std::function<void(const std::string& trouble)>;

// A claim on an extent: nobody reuses it while the lease lives. Subclasses know how to give it back.
class Lease : public Interface {
 public:
  Lease(std::shared_ptr<ArenaFile> file, Extent extent, bool scarce = false)
      : file_(std::move(file)), extent_(extent), scarce_(scarce) {}

  [[nodiscard]] ArenaFile& file() const { return *file_; }
  [[nodiscard]] const std::shared_ptr<ArenaFile>& shared_file() const { return file_; }
  [[nodiscard]] Extent extent() const { return extent_; }
  // Its maker was running out of room, so a reader should copy it and let go.
  [[nodiscard]] bool scarce() const { return scarce_; }
  // Of a blob from another host, only the parts that were fetched may be read.
  [[nodiscard]] virtual bool is_here() const { return true; }
  // NOLINTNEXTLINE(performance-unnecessary-value-param): subclasses keep them
  virtual void fetch(Ranges /*ranges*/, Fetched done) const { done(""); }
  // Its first block, for a reader that will want the same of the blobs that came with it.
  virtual void fetch_start(Fetched done) const;

 private:
  std::shared_ptr<ArenaFile> file_;
  Extent extent_;
  bool scarce_;
};

// Bytes that stay in place while this lives.
struct View {
  std::shared_ptr<const void> owner;
  std::span<std::byte> bytes;
};

// The bytes of one argument or result, on the heap or in the arena. Copies share them, on any thread.
class Blob {
 public:
  Blob() = default;
  explicit Blob(std::string bytes);
  explicit Blob(std::shared_ptr<const Lease> lease) : lease_(std::move(lease)) {}

  [[nodiscard]] std::size_t size() const { return lease_ ? lease_->extent().size : heap_bytes().size(); }
  [[nodiscard]] bool empty() const { return !lease_ && !heap_; }
  [[nodiscard]] bool is_here() const { return !lease_ || lease_->is_here(); }
  // Null for a blob on the heap.
  [[nodiscard]] const std::shared_ptr<const Lease>& lease() const { return lease_; }
  [[nodiscard]] std::string_view heap_bytes() const { return {heap_.get(), heap_ ? heap_size_ : 0}; }
  // Some of the bytes of a blob on the heap, which keep the rest alive.
  [[nodiscard]] Blob part(std::string_view bytes) const;

  // The bytes themselves. Only their maker, before sending them, or their only reader may write.
  [[nodiscard]] View view() const;
  // Bytes that may be written without anyone else seeing it. In the arena, pages are copied on write.
  [[nodiscard]] View private_view() const;

 private:
  std::shared_ptr<char> heap_;
  std::size_t heap_size_ = 0;  // means nothing without `heap_`
  std::shared_ptr<const Lease> lease_;
};

}  // namespace shoal::memory
