#include "shoal/transfer/end_memory.h"

#include <sched.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <random>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/sys/process.h"
#include "shoal/sys/shared_regions.h"
#include "shoal/sys/thread.h"

namespace shoal::transfer {
namespace {

constexpr const char* kEndFileName = "shoal-weights";

}  // namespace

Status Status::given_up(std::string_view why) const {
  Status status = *this;
  status.stage = stage == Stage::kAbsent ? Stage::kRefused : Stage::kFailed;
  why.copy(status.reason.data(), status.reason.size());
  return status;
}

EndMemory::EndMemory() : file_(sys::memory_file(kEndFileName, kBytes)), memory_(file_, 0, kBytes) {
  sys::reserve(file_, 0, kNote.at);
  std::random_device random;
  address_ = {.pid = ::getpid(), .fd = file_.get(), .token = (std::uint64_t{random()} << 32U) | random()};
  header().token = address_.token;
}

EndMemory::EndMemory(const Address& address) : address_(address) {
  const sys::Fd file = sys::open_memory_file_of(address.pid, address.fd, kEndFileName);
  std::uint64_t token = 0;
  if (::pread(file.get(), &token, sizeof token, 0) != sizeof token || token != address.token)
    throw Error(concat("process ", address.pid, " here does not have that end open"));
  memory_ = sys::Mapping(file, 0, kBytes);
}

EndMemory::~EndMemory() {
  if (file_) close();
}

bool EndMemory::is_abandoned() const {
  const auto owner = sys::status_of(address_.pid);
  return header().closed.load() || owner.is_gone() || owner.exiting;
}

std::string_view EndMemory::read(const Area& area, std::size_t bytes) const {
  return {reinterpret_cast<const char*>(memory_.data() + area.at), std::min(bytes, area.bytes)};
}

void EndMemory::write(const Area& area, std::string_view bytes) const {
  if (bytes.empty()) return;
  if (bytes.size() > area.bytes)
    throw Error(concat(area.contents, " would take over ", byte_size(area.bytes)));
  sys::reserve(file_, area.at, bytes.size());
  std::memcpy(memory_.data() + area.at, bytes.data(), bytes.size());
}

void EndMemory::ring() const {
  header().bell.fetch_add(1);
  if (header().sleepers.load() > 0) sys::futex_wake(header().bell, INT_MAX);
}

void EndMemory::wait(std::uint32_t rung, Time deadline, Duration spin) const {
  // The peer is usually within one segment of ringing. Yielding lets it run if it shares this core.
  for (const Time end = std::min(deadline, Clock::now() + spin); Clock::now() < end; ::sched_yield()) {
    if (header().bell.load() != rung) return;
  }
  header().sleepers.fetch_add(1);
  sys::futex_wait(header().bell, rung, deadline);
  header().sleepers.fetch_sub(1);
}

}  // namespace shoal::transfer
