// What a fork of a driver or a worker may touch. All of it is guarded by the GIL, which os.fork() holds.
#pragma once

#include <memory>
#include <utility>

#include "shoal/base/noncopyable.h"
#include "shoal/memory/blob.h"
#include "shoal/sys/mapping.h"

namespace shoal::bindings {

// How many forks lie between the first process and this one.
unsigned fork_depth();
[[noreturn]] void refuse_in_fork();

// Holds what belongs to one process. In a forked child, whose copies of locks may be held and whose rings
// are the parent's, it can be neither used nor destroyed.
template <class T>
class ProcessLocal {
 public:
  explicit ProcessLocal(T value) : value_(std::move(value)) {}
  ProcessLocal(ProcessLocal&& other) noexcept : value_(std::move(other.value_)), depth_(other.depth_) {}
  ProcessLocal(const ProcessLocal&) = delete;
  ProcessLocal& operator=(const ProcessLocal&) = delete;
  ProcessLocal& operator=(ProcessLocal&&) = delete;
  ~ProcessLocal() {
    if (is_ours()) value_.~T();
  }

  [[nodiscard]] bool is_ours() const { return depth_ == fork_depth(); }
  [[nodiscard]] const T& get() const {
    if (!is_ours()) refuse_in_fork();
    return value_;
  }
  const T* operator->() const { return &get(); }

 private:
  union {
    T value_;  // NOLINT(readability-identifier-naming): private, but for the union
  };
  unsigned depth_ = fork_depth();
};

// A payload in the arena that the user's arrays point into. Across a fork they behave as any other
// memory: they stay valid in the child, and neither side sees the other's writes.
class Pin : public std::enable_shared_from_this<Pin>, NonCopyable {
 public:
  // False once so much is pinned that arrays should be copied out instead.
  static bool has_room();

  Pin(const memory::Blob& blob, bool sole_reader);
  ~Pin();

  [[nodiscard]] std::span<std::byte> bytes() const { return view_.get().bytes; }
  void copy_on_write();

 private:
  [[nodiscard]] bool remap(sys::Mapping::Writes writes) const;

  ProcessLocal<memory::View> view_;
  const memory::Lease* lease_;
  bool shared_;
  bool remapped_ = false;
};

}  // namespace shoal::bindings
