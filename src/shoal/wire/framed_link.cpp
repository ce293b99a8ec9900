#include "shoal/wire/framed_link.h"

#include <cstring>
#include <utility>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/memory/arena_file.h"
#include "shoal/wire/manifest.h"

namespace shoal::wire {
namespace {

// The link's own frames.
constexpr std::uint16_t kRefDropped = 0xffff;  // the one numbered `call`
constexpr std::uint16_t kFetch = 0xfffe;       // question `call`: bring these ranges of blob `parent` here
constexpr std::uint16_t kFetched = 0xfffd;     // its answer: what went wrong, if anything
constexpr std::uint16_t kBorrowPart = 0xfffc;  // number `call` of manifest `parent`

template <class T>
void append_raw(std::string& bytes, const T& value) {
  bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
}

template <class T>
T read_raw(const std::string& bytes, std::size_t offset) {
  T value{};
  std::memcpy(&value, bytes.data() + offset, sizeof value);
  return value;
}

// Reading past the arena's end would raise SIGBUS.
bool fits_in_arena(memory::Extent extent) {
  const std::uint64_t end = memory::ArenaFile::region(memory::ArenaFile::kRegions).offset;
  return extent.size <= limits::kRegionBytes && extent.offset <= end - extent.size;
}

// Drops a buffer's used front once that is its larger part, and the room that a burst left behind.
void compact(std::string& bytes, std::size_t& used) {
  if (used * 2 < bytes.size()) return;
  bytes.erase(0, std::exchange(used, 0));
  if (bytes.empty() && bytes.capacity() > 4 * limits::kRingBytes) bytes.shrink_to_fit();
}

}  // namespace

// In the stream, a frame is its header, one BlobRef for each attachment, and the body.
struct FramedLink::Header {
  std::uint16_t version;
  std::uint16_t type;
  std::uint32_t incarnation;
  std::uint32_t body_bytes;
  std::uint32_t attachments;
  std::uint64_t call;
  std::uint64_t parent;
};

void FramedLink::send(const Frame& frame, Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  if (closed_) return;
  append(frame);
  write_backlog(urgency);
}

void FramedLink::send_later(const Frame& frame) {
  const std::scoped_lock lock(mutex_);
  if (!closed_) append(frame);
}

void FramedLink::flush(Urgency urgency) {
  const std::scoped_lock lock(mutex_);
  if (!closed_ && backlog_written_ < backlog_.size()) write_backlog(urgency);
}

void FramedLink::append(const Frame& frame) {
  append_raw(backlog_, Header{.version = kVersion,
                              .type = frame.type,
                              .incarnation = incarnation_,
                              .body_bytes = static_cast<std::uint32_t>(frame.body.size()),
                              .attachments = static_cast<std::uint32_t>(frame.attachments.size()),
                              .call = frame.call,
                              .parent = frame.parent});
  for (const memory::Blob& blob : frame.attachments) append_raw(backlog_, lend(blob));
  backlog_ += frame.body;
}

void FramedLink::write_backlog(Urgency urgency) {
  backlog_written_ += write(std::string_view(backlog_).substr(backlog_written_), urgency);
  backed_up_.store(backlog_written_ < backlog_.size(), std::memory_order_release);
  compact(backlog_, backlog_written_);
}

std::optional<FramedLink::Header> FramedLink::whole_frame() const {
  const std::size_t waiting = received_.size() - received_taken_;
  if (waiting < sizeof(Header)) return std::nullopt;
  const auto header = read_raw<Header>(received_, received_taken_);
  if (header.version != kVersion) {
    throw Error(concat("the other end speaks version ", header.version, " of Shoal's protocol, and this end ",
                       kVersion, ". Install the same Shoal on both."));
  }
  const std::size_t size = sizeof(Header) + (header.attachments * sizeof(BlobRef)) + header.body_bytes;
  if (header.incarnation != incarnation_ || size > limits::kFrameBytes)
    throw Error("a frame has a damaged header");
  return waiting < size ? std::nullopt : std::optional(header);
}

bool FramedLink::receive(Frame& frame) {
  while (true) {
    const std::optional<Header> header = whole_frame();
    if (!header) {
      compact(received_, received_taken_);
      if (read_into(received_)) continue;
      break;
    }
    received_taken_ += sizeof(Header);
    frame.attachments.clear();
    for (std::uint32_t i = 0; i < header->attachments; ++i, received_taken_ += sizeof(BlobRef)) {
      const auto ref = read_raw<BlobRef>(received_, received_taken_);
      if (!fits_in_arena(ref.extent)) throw Error("a frame has a damaged attachment");
      frame.attachments.push_back(ref.extent.size > 0 ? borrow(ref) : lent(ref.id));
    }
    frame.body.assign(received_, received_taken_, header->body_bytes);
    received_taken_ += header->body_bytes;
    frame.type = header->type;
    frame.call = header->call;
    frame.parent = header->parent;
    if (!handle_own(frame)) return true;
  }
  if (backed_up_.load()) flush();
  return false;
}

bool FramedLink::handle_own(const Frame& frame) {
  if (frame.type < kBorrowPart) return false;
  if (frame.type == kBorrowPart) {
    lend_part(frame.parent, frame.call);
    return true;
  }
  if (frame.type == kFetch) {
    memory::Ranges ranges;
    for (std::size_t at = 0; at + sizeof(memory::Extent) <= frame.body.size(); at += sizeof(memory::Extent))
      ranges.push_back(read_raw<memory::Extent>(frame.body, at));
    const auto answer = [link = shared_from_this(), question = frame.call](const std::string& trouble) {
      link->send({.type = kFetched, .call = question, .body = trouble}, Urgency::kNow);
    };
    lent(frame.parent).lease()->fetch(std::move(ranges), answer);
    return true;
  }
  std::unique_lock lock(mutex_);
  const auto ref = lent_.extract(frame.call);
  const auto fetch = fetches_.extract(frame.call);
  lock.unlock();
  if (fetch) fetch.mapped()(frame.body);
  return true;
}

void FramedLink::ask_for_bytes(std::uint64_t ref, const memory::Ranges& ranges, memory::Fetched done) {
  Frame frame{.type = kFetch, .parent = ref};
  for (const memory::Extent& range : ranges) append_raw(frame.body, range);
  {
    const std::scoped_lock lock(mutex_);
    frame.call = ++last_id_;
    fetches_.emplace(frame.call, std::move(done));
  }
  send(frame, Urgency::kNow);
}

BlobRef FramedLink::lend(const memory::Blob& blob) {
  // Lending a blob back to where it came from would make it depend on this process staying alive.
  const auto* borrowed = dynamic_cast<const Borrowed*>(blob.lease().get());
  if (borrowed != nullptr && borrowed->link().get() == this) return {.id = borrowed->ref().id};
  BlobRef ref = describe(blob);
  ref.id = ++last_id_;
  ref.scarce = blob.lease()->scarce() ? 1 : 0;
  if (const auto* manifest = dynamic_cast<const Manifest*>(blob.lease().get())) {
    ref.is_manifest = 1;
    last_id_ += manifest->parts().size();
  }
  lent_.emplace(ref.id, blob);
  return ref;
}

std::uint64_t FramedLink::borrow_part(std::uint64_t manifest, std::size_t index) {
  send_later({.type = kBorrowPart, .call = index, .parent = manifest});  // a fetch or a drop follows
  return manifest + 1 + index;
}

void FramedLink::lend_part(std::uint64_t manifest, std::uint64_t index) {
  const memory::Blob whole = lent(manifest);
  const auto* listed = dynamic_cast<const Manifest*>(whole.lease().get());
  if (listed == nullptr || index >= listed->parts().size() || !listed->parts()[index].lease())
    throw Error("a frame names a part that no manifest lists");
  const std::scoped_lock lock(mutex_);
  lent_.try_emplace(manifest + 1 + index, listed->parts()[index]);
}

memory::Blob FramedLink::lent(std::uint64_t id) {
  const std::scoped_lock lock(mutex_);
  const auto found = lent_.find(id);
  if (found == lent_.end()) throw Error("a frame names a blob that was never lent");
  return found->second;
}

void FramedLink::close() {
  std::unordered_map<std::uint64_t, memory::Blob> dropped_after_unlocking;
  const std::scoped_lock lock(mutex_);
  closed_ = true;
  dropped_after_unlocking.swap(lent_);
}

Borrowed::Borrowed(std::shared_ptr<FramedLink> link, const BlobRef& ref,
                   std::shared_ptr<memory::ArenaFile> file, memory::Extent extent)
    : Lease(std::move(file), extent, ref.scarce != 0), link_(std::move(link)), ref_(ref) {}

Borrowed::~Borrowed() { link_->send({.type = kRefDropped, .call = ref_.id}, link_->urgency_of_returns()); }

void Borrowed::fetch(memory::Ranges ranges, memory::Fetched done) const {
  link_->ask_for_bytes(ref_.id, ranges, std::move(done));
}

}  // namespace shoal::wire
