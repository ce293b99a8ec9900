#include "shoal/sys/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"

namespace shoal::sys {
namespace {

void* map(void* address, std::size_t size, Mapping::Writes writes, const Fd& file, std::uint64_t offset) {
  const int flags =
      (writes == Mapping::Writes::kPrivate ? MAP_PRIVATE : MAP_SHARED) | (address != nullptr ? MAP_FIXED : 0);
  const int access = writes == Mapping::Writes::kNone ? PROT_READ : PROT_READ | PROT_WRITE;
  return ::mmap(address, size, access, flags, file.get(), static_cast<off_t>(offset));
}

}  // namespace

std::size_t page_size() {
  static const auto size = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return size;
}

Fd memory_file(const char* name, std::uint64_t size) {
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < size) {
    throw Error(concat("Shoal's shared memory is a large sparse file, and files are limited to ",
                       byte_size(limit.rlim_cur), " here. Lift the limit with `ulimit -f unlimited`."));
  }
  Fd file(check(::memfd_create(name, MFD_CLOEXEC), "create shared memory"));
  check(retry([&] { return ::ftruncate(file.get(), static_cast<off_t>(size)); }), "size shared memory");
  return file;
}

Fd reserved_file(const char* name, std::uint64_t size) {
  Fd file = memory_file(name, size);
  reserve(file, 0, size);
  return file;
}

void reserve(const Fd& file, std::uint64_t offset, std::uint64_t size) {
  // In steps, because a signal undoes the whole of an interrupted call.
  constexpr std::uint64_t kStep = 4 * limits::kMiB;
  for (std::uint64_t done = 0; done < size; done += kStep) {
    const auto step = static_cast<off_t>(std::min(kStep, size - done));
    if (retry([&] { return ::fallocate(file.get(), 0, static_cast<off_t>(offset + done), step); }) < 0) {
      const int code = errno;
      discard(file, offset, done);
      errno = code;
      throw_errno(concat("reserve ", byte_size(size), " of shared memory"));
    }
  }
}

void discard(const Fd& file, std::uint64_t offset, std::uint64_t size) noexcept {
  retry([&] {
    return ::fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset),
                       static_cast<off_t>(size));
  });
}

Mapping::Mapping(const Fd& file, std::uint64_t offset, std::size_t size, Writes writes) {
  void* mapped = map(nullptr, size, writes, file, offset);
  if (mapped == MAP_FAILED) throw_errno(concat("map ", byte_size(size), " of shared memory"));
  bytes_ = {static_cast<std::byte*>(mapped), size};
}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  Mapping taken(std::move(other));
  std::swap(bytes_, taken.bytes_);
  return *this;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

bool is_unwritten(std::span<const std::byte> bytes) noexcept {
  constexpr std::uint64_t kPresent = std::uint64_t{1} << 63;
  constexpr std::uint64_t kSwapped = std::uint64_t{1} << 62;
  constexpr std::uint64_t kOfFile = std::uint64_t{1} << 61;
  const int pagemap = ::open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (pagemap < 0) return false;
  std::size_t page = reinterpret_cast<std::uintptr_t>(bytes.data()) / page_size();
  const std::size_t end = page + (round_up(bytes.size(), page_size()) / page_size());
  bool is_clean = true;
  bool has_any = false;  // a sandbox may answer with nothing but zeros
  for (std::array<std::uint64_t, 2048> entries{}; is_clean && page < end; page += entries.size()) {
    const std::span some(entries.data(), std::min(entries.size(), end - page));
    is_clean =
        ::pread(pagemap, some.data(), some.size_bytes(), static_cast<off_t>(page * sizeof entries[0])) ==
        static_cast<ssize_t>(some.size_bytes());
    for (const std::uint64_t entry : some) {
      is_clean = is_clean && ((entry & kOfFile) != 0 || (entry & (kPresent | kSwapped)) == 0);
      has_any = has_any || (entry & kOfFile) != 0;
    }
  }
  ::close(pagemap);
  return is_clean && has_any;
}

bool remap(std::span<std::byte> bytes, const Fd& file, std::uint64_t offset,
           Mapping::Writes writes) noexcept {
  return map(bytes.data(), bytes.size(), writes, file, offset) != MAP_FAILED;
}

}  // namespace shoal::sys
