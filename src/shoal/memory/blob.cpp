#include "shoal/memory/blob.h"

#include "shoal/base/limits.h"
#include "shoal/memory/arena_file.h"

namespace shoal::memory {
namespace {

View leased_view(std::shared_ptr<const Lease> lease, View mapped) {
  // The mapping goes first, then the lease.
  using Both = std::pair<std::shared_ptr<const Lease>, std::shared_ptr<const void>>;
  return {.owner = std::make_shared<Both>(std::move(lease), std::move(mapped.owner)), .bytes = mapped.bytes};
}

}  // namespace

void Lease::fetch_start(Fetched done) const { fetch({{.size = limits::kFetchBlock}}, std::move(done)); }

Blob::Blob(std::string bytes) : heap_size_(bytes.size()) {
  if (bytes.empty()) return;
  auto owner = std::make_shared<std::string>(std::move(bytes));
  char* start = owner->data();
  heap_ = std::shared_ptr<char>(std::move(owner), start);
}

Blob Blob::part(std::string_view bytes) const {
  Blob part;
  if (bytes.empty()) return part;
  part.heap_ = std::shared_ptr<char>(heap_, heap_.get() + (bytes.data() - heap_.get()));
  part.heap_size_ = bytes.size();
  return part;
}

View Blob::view() const {
  if (lease_) return leased_view(lease_, lease_->file().map(lease_->extent()));
  if (!heap_) return {};
  return {.owner = heap_, .bytes = std::as_writable_bytes(std::span(heap_.get(), heap_size_))};
}

View Blob::private_view() const {
  if (lease_) return leased_view(lease_, lease_->file().map_private(lease_->extent()));
  return Blob(std::string(heap_bytes())).view();
}

}  // namespace shoal::memory
