#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "shoal/wire/link.h"

namespace shoal::wire {

// What a frame says of an attachment. An empty extent hands back a blob that the receiver itself lent as
// `id`.
struct BlobRef {
  std::uint64_t id = 0;
  memory::Extent extent{};  // between hosts, its offset is the blob's number in the object manager of `host`
  std::uint32_t host = 0;
  std::uint8_t is_shared = 0;  // between hosts: so many were offered it that it is best passed down the tree
  std::uint8_t scarce = 0;
  std::uint8_t is_here = 0;
  std::uint8_t is_manifest = 0;  // its parts have the ids that follow its own
};

// Frames and blobs over a stream of bytes, which a subclass provides.
//
// Attachments are lent, not copied. The sender keeps each until the receiver's copy is gone and says so; a
// receiver that passes one on lends it in turn. No count is shared, so when a process dies, closing
// its links is all it takes to free what it held.
//
// Make it with std::make_shared.
class FramedLink : public Link, public std::enable_shared_from_this<FramedLink> {
 public:
  void send(const Frame& frame, Urgency urgency) override;
  bool receive(Frame& frame) override;
  [[nodiscard]] bool has_unsent() const override { return backed_up_.load(); }
  void close() override;

  // As send(), but it waits here until the next send() or flush().
  void send_later(const Frame& frame);
  void flush(Urgency urgency = Urgency::kNow);
  // Has the peer lend one part of a manifest that it has lent, and returns the part's id.
  std::uint64_t borrow_part(std::uint64_t manifest, std::size_t index);

 protected:
  explicit FramedLink(std::uint32_t incarnation) : incarnation_(incarnation) {}
  void note_backed_up() { backed_up_.store(true); }

 private:
  friend class Borrowed;
  struct Header;

  // Under the lock. Returns how many bytes were taken. It calls note_backed_up() before it asks for room.
  virtual std::size_t write(std::string_view bytes, Urgency urgency) = 0;
  // Appends what has arrived. False if there was nothing.
  virtual bool read_into(std::string& buffer) = 0;
  // All of it but the id.
  virtual BlobRef describe(const memory::Blob& blob) = 0;
  virtual memory::Blob borrow(const BlobRef& ref) = 0;
  // Of the word that a borrowed blob is gone.
  [[nodiscard]] virtual Urgency urgency_of_returns() const { return Urgency::kNow; }

  void append(const Frame& frame);
  void write_backlog(Urgency urgency);
  [[nodiscard]] std::optional<Header> whole_frame() const;
  BlobRef lend(const memory::Blob& blob);
  memory::Blob lent(std::uint64_t id);
  void lend_part(std::uint64_t manifest, std::uint64_t index);
  // False if the frame is not the link's own.
  bool handle_own(const Frame& frame);
  void ask_for_bytes(std::uint64_t ref, const memory::Ranges& ranges, memory::Fetched done);

  std::uint32_t incarnation_;

  // A blob's destructor may send on any link, so no blob is dropped while this is held.
  std::mutex mutex_;
  std::string backlog_;
  std::size_t backlog_written_ = 0;
  std::unordered_map<std::uint64_t, memory::Blob> lent_;
  std::unordered_map<std::uint64_t, memory::Fetched> fetches_;
  std::uint64_t last_id_ = 0;
  bool closed_ = false;
  std::atomic<bool> backed_up_ = false;

  std::string received_;
  std::size_t received_taken_ = 0;
};

// The receiver's side of a lent blob.
class Borrowed : public memory::Lease {
 public:
  Borrowed(std::shared_ptr<FramedLink> link, const BlobRef& ref, std::shared_ptr<memory::ArenaFile> file,
           memory::Extent extent);
  ~Borrowed() override;

  [[nodiscard]] bool is_here() const override { return ref_.is_here != 0; }
  // Asks the peer that lent it, which shares this host's arena.
  void fetch(memory::Ranges ranges, memory::Fetched done) const override;

  [[nodiscard]] const std::shared_ptr<FramedLink>& link() const { return link_; }
  [[nodiscard]] const BlobRef& ref() const { return ref_; }

 private:
  std::shared_ptr<FramedLink> link_;
  BlobRef ref_;
};

}  // namespace shoal::wire
