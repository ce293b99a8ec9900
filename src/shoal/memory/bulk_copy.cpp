#include "shoal/memory/bulk_copy.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/sys/thread.h"

namespace shoal::memory {
namespace {

constexpr std::size_t kChunk = 256 * limits::kKiB;
constexpr std::size_t kLine = 64;

#ifdef __x86_64__
// Four pages at a time keep four of the processor's prefetch streams going.
constexpr std::size_t kPage = 4 * limits::kKiB;
constexpr std::size_t kBlock = 4 * kPage;

void stream_block_sse2(std::byte* to, const std::byte* from) {
  for (std::size_t offset = 0; offset < kPage; offset += kLine) {
    for (std::size_t line = offset; line < kBlock; line += kPage) {
      for (std::size_t at = line; at < line + kLine; at += sizeof(__m128i)) {
        _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                         _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
      }
    }
  }
}

// A store of a whole line is much faster than four parts of one. Two halves, with AVX2, are not.
[[gnu::target("avx512f")]] void stream_block_avx512(std::byte* to, const std::byte* from) {
  for (std::size_t offset = 0; offset < kPage; offset += kLine) {
    for (std::size_t at = offset; at < kBlock; at += kPage) {
      // The processor's own prefetching stops at each page's end. This one never faults.
      __builtin_prefetch(from + at + kBlock, 0, 2);
      _mm512_stream_si512(reinterpret_cast<__m512i*>(to + at), _mm512_loadu_si512(from + at));
    }
  }
}
#endif

// Threads claim chunks as they go, so a helper that gets no core delays nothing.
class SharedCopy {
 public:
  SharedCopy(std::byte* to, const std::byte* from, std::size_t size)
      : to_(to),
        from_(from),
        size_(size),
        chunks_left_(static_cast<std::uint32_t>((size + kChunk - 1) / kChunk)) {}

  void work() {
    for (std::size_t at = claimed_.fetch_add(kChunk); at < size_; at = claimed_.fetch_add(kChunk)) {
      stream_copy(to_ + at, from_ + at, std::min(kChunk, size_ - at));
      if (chunks_left_.fetch_sub(1) == 1) sys::futex_wake(chunks_left_);
    }
  }

  void wait() {
    while (const std::uint32_t left = chunks_left_.load()) sys::futex_wait(chunks_left_, left, kNever);
  }

 private:
  std::byte* to_;
  const std::byte* from_;
  std::size_t size_;
  std::atomic<std::size_t> claimed_ = 0;
  std::atomic<std::uint32_t> chunks_left_;
};

bool has_second_core() {
  cpu_set_t usable;
  return ::sched_getaffinity(0, sizeof usable, &usable) != 0 || CPU_COUNT(&usable) > 1;
}

void call_helper(std::shared_ptr<SharedCopy> copy) {
  static std::atomic<bool> helping = false;
  if (!has_second_core() || helping.exchange(true)) return;
  try {
    sys::start_thread("shoal-copy", [copy = std::move(copy)] {
      copy->work();
      helping.store(false);
    }).detach();
  } catch (const Error&) {
    helping.store(false);  // at the thread limit, the copy is only slower
  }
}

}  // namespace

void stream_copy(std::byte* to, const std::byte* from, std::size_t size, [[maybe_unused]] Vectors vectors) {
  std::size_t done = 0;
#ifdef __x86_64__
  if (size >= kLine + kBlock) {
    done = -reinterpret_cast<std::uintptr_t>(to) % kLine;
    std::memcpy(to, from, done);
    const auto stream_block = vectors == Vectors::kAvx512 ? stream_block_avx512 : stream_block_sse2;
    for (; done + kBlock <= size; done += kBlock) stream_block(to + done, from + done);
    _mm_sfence();
  }
#endif
  std::memcpy(to + done, from + done, size - done);
}

void bulk_copy(std::byte* to, const std::byte* from, std::size_t size) {
  if (size < limits::kBulkCopy) {
    std::memcpy(to, from, size);
    return;
  }
  // So that every chunk starts a line.
  const std::size_t head = -reinterpret_cast<std::uintptr_t>(to) % kLine;
  std::memcpy(to, from, head);
  const auto copy = std::make_shared<SharedCopy>(to + head, from + head, size - head);
  call_helper(copy);
  copy->work();
  copy->wait();
}

}  // namespace shoal::memory
