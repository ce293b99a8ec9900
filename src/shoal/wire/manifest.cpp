#include "shoal/wire/manifest.h"

#include <algorithm>
#include <atomic>
#include <utility>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/wire/codec.h"
#include "shoal/wire/framed_link.h"

namespace shoal::wire {
namespace {

struct Entry {
  memory::Extent extent{};  // empty for a blob on the heap, whose bytes are here instead
  bool scarce = false;
  bool is_here = true;
  std::string bytes{};
  static auto fields(auto& self) {
    return std::tie(self.extent.offset, self.extent.size, self.scarce, self.is_here, self.bytes);
  }
};

memory::Blob write_list(memory::Allocator& allocator, const Blobs& parts) {
  Frame list;
  Writer writer(list);
  writer.put(static_cast<std::uint32_t>(parts.size()));
  for (const memory::Blob& part : parts) {
    const auto& lease = part.lease();
    writer.put(lease
                   ? Entry{.extent = lease->extent(), .scarce = lease->scarce(), .is_here = lease->is_here()}
                   : Entry{.bytes = std::string(part.heap_bytes())});
  }
  return allocator.share(memory::Blob(std::move(list.body)));
}

std::vector<Entry> read_list(const memory::Blob& manifest) {
  const memory::View view = manifest.view();
  Frame list{.body = {reinterpret_cast<const char*>(view.bytes.data()), view.bytes.size()}};
  std::vector<Entry> entries;
  Reader(list).get(entries);
  return entries;
}

template <class Kind>
const Kind* only_lease(const Blobs& list) {
  return list.size() == 1 ? dynamic_cast<const Kind*>(list[0].lease().get()) : nullptr;
}

// What the parts of one borrowed manifest share.
struct Source {
  std::shared_ptr<FramedLink> link;
  std::uint64_t id = 0;
  std::shared_ptr<memory::ArenaFile> file;
  std::weak_ptr<const memory::Lease> manifest;
  std::atomic<bool> has_starts = false;
};

// Its lender hears of it only if it is fetched, or outlives the manifest.
class Part final : public memory::Lease {
 public:
  Part(std::shared_ptr<Source> source, std::size_t index, const Entry& entry)
      : Lease(source->file, entry.extent, entry.scarce),
        source_(std::move(source)),
        index_(index),
        was_here_(entry.is_here) {}

  [[nodiscard]] bool is_here() const override { return was_here_ || is_in_start({.size = extent().size}); }

  void fetch(memory::Ranges ranges, memory::Fetched done) const override {
    if (std::ranges::all_of(ranges, [this](memory::Extent range) { return is_in_start(range); })) {
      done("");
    } else {
      borrow().fetch(std::move(ranges), std::move(done));
    }
  }

  void fetch_start(memory::Fetched done) const override {
    const auto manifest = source_->manifest.lock();
    if (!manifest || source_->has_starts.load()) {
      Lease::fetch_start(std::move(done));
      return;
    }
    manifest->fetch({}, [weak = std::weak_ptr(source_), done = std::move(done)](const std::string& trouble) {
      if (const auto source = weak.lock(); source && trouble.empty()) source->has_starts.store(true);
      done(trouble);
    });
  }

  const Borrowed& borrow() const {  // NOLINT(modernize-use-nodiscard)
    std::call_once(once_, [this] {
      const BlobRef ref{.id = source_->link->borrow_part(source_->id, index_)};
      borrowed_ = std::make_unique<Borrowed>(source_->link, ref, source_->file, extent());
    });
    return *borrowed_;
  }

 private:
  [[nodiscard]] bool is_in_start(memory::Extent range) const {
    return range.offset + range.size <= limits::kFetchBlock && source_->has_starts.load();
  }

  std::shared_ptr<Source> source_;
  std::size_t index_;
  bool was_here_;
  mutable std::once_flag once_;
  mutable std::unique_ptr<Borrowed> borrowed_;
};

struct OpenManifest : NonCopyable {
  ~OpenManifest() {
    for (const std::weak_ptr<const Part>& weak : parts) {
      if (const auto part = weak.lock()) part->borrow();
    }
  }

  memory::Blob manifest;
  std::vector<std::weak_ptr<const Part>> parts;
};

}  // namespace

Manifest::Manifest(memory::Blob list, Blobs parts)
    : Lease(list.lease()->shared_file(), list.lease()->extent()),
      list_(std::move(list)),
      parts_(std::move(parts)) {}

void Manifest::fetch(memory::Ranges /*ranges*/, memory::Fetched done) const {
  std::unique_lock lock(mutex_);
  if (has_starts_) {
    lock.unlock();
    done("");
    return;
  }
  waiters_.push_back(std::move(done));
  if (waiters_.size() > 1) return;
  missing_ = parts_.size();
  lock.unlock();
  const auto note = [self = shared_from_this()](const std::string& trouble) { self->note_fetched(trouble); };
  for (const memory::Blob& part : parts_) {
    if (part.is_here()) {
      note("");
    } else {
      part.lease()->fetch_start(note);
    }
  }
}

void Manifest::note_fetched(const std::string& trouble) const {
  std::unique_lock lock(mutex_);
  if (trouble_.empty()) trouble_ = trouble;
  if (--missing_ > 0) return;
  const std::string first_trouble = std::exchange(trouble_, {});
  const std::vector waiters = std::exchange(waiters_, {});
  has_starts_ = first_trouble.empty();
  lock.unlock();
  for (const memory::Fetched& done : waiters) done(first_trouble);
}

void make_manifests(memory::Allocator& allocator, std::vector<Blobs>& lists) {
  for (Blobs& list : lists) {
    if (list.size() < limits::kManifestParts) continue;
    memory::Blob written;
    try {
      written = write_list(allocator, list);
    } catch (const Error&) {
      continue;  // the parts are then lent one by one
    }
    list = {memory::Blob(std::make_shared<Manifest>(std::move(written), std::move(list)))};
  }
}

void expand_manifests(std::vector<Blobs>& lists) {
  for (Blobs& list : lists) {
    if (const auto* manifest = only_lease<Manifest>(list)) list = Blobs(manifest->parts());
  }
}

Blobs open_manifests(std::vector<Blobs>& lists) {
  Blobs manifests;
  for (Blobs& list : lists) {
    const auto* borrowed = only_lease<Borrowed>(list);
    if (borrowed == nullptr || borrowed->ref().is_manifest == 0) continue;
    const auto open = std::make_shared<OpenManifest>();
    open->manifest = std::exchange(list, {}).front();
    const auto source = std::make_shared<Source>(borrowed->link(), borrowed->ref().id,
                                                 borrowed->shared_file(), open->manifest.lease());
    for (Entry& entry : read_list(open->manifest)) {
      if (entry.extent.size == 0) {
        list.emplace_back(std::move(entry.bytes));
      } else {
        auto part = std::make_shared<const Part>(source, list.size(), entry);
        open->parts.push_back(part);
        list.emplace_back(std::move(part));
      }
    }
    manifests.emplace_back(std::shared_ptr<const memory::Lease>(open, borrowed));
  }
  return manifests;
}

}  // namespace shoal::wire
