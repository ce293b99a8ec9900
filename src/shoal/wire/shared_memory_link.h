#pragma once

#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>

#include "shoal/memory/arena_file.h"
#include "shoal/memory/ward.h"
#include "shoal/wire/bell.h"
#include "shoal/wire/byte_ring.h"
#include "shoal/wire/link.h"

namespace shoal::wire {

// A link between two processes on one host: a ring each way, and the peer's bell.
//
// Attachments are lent, not copied. The sender keeps each until the receiver's copy is gone and says so; a
// receiver that passes one on becomes a lender in turn. No count lives in shared memory, so when a process
// dies, closing its links is all it takes to free what it held.
//
// Make it with std::make_shared.
class SharedMemoryLink final : public Link, public std::enable_shared_from_this<SharedMemoryLink> {
 public:
  enum class End : std::uint8_t { kDriver, kWorker };

  static sys::Fd create_memory();
  // `worker` is the worker's incarnation, and the number of its region in the arena.
  SharedMemoryLink(const sys::Fd& memory, End end, std::uint32_t worker, Bell peer,
                   std::shared_ptr<memory::ArenaFile> arena);

  void send(const Frame& frame, Urgency urgency) override;
  bool receive(Frame& frame) override;
  [[nodiscard]] bool has_unsent() const override { return backed_up_.load(); }
  void close() override;

 private:
  class BorrowedLease;
  struct Header;
  struct Loan;

  void write_backlog(Urgency urgency);
  [[nodiscard]] std::optional<Header> whole_frame() const;
  bool read_more();
  Loan lend(const memory::Blob& blob);
  memory::Blob borrow(const Loan& loan);
  void end_loan(std::uint64_t id);

  sys::Mapping memory_;
  ByteRing* outbound_;
  ByteRing* inbound_;
  std::uint32_t worker_;
  Bell peer_;
  std::shared_ptr<memory::ArenaFile> arena_;
  std::unique_ptr<memory::Ward> ward_;  // the worker's region, at the driver's end

  // A blob's destructor may send on any link, so no blob is dropped while this is held.
  std::mutex mutex_;
  std::string backlog_;
  std::size_t backlog_written_ = 0;
  std::unordered_map<std::uint64_t, memory::Blob> lent_;
  std::uint64_t last_loan_ = 0;
  bool closed_ = false;
  std::atomic<bool> backed_up_ = false;

  std::string received_;
  std::size_t received_taken_ = 0;
};

}  // namespace shoal::wire
