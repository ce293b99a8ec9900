#pragma once

#include <cerrno>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace shoal::sys {

// Throws an Error that names what was being done, errno, and the limit behind it if there is one.
[[noreturn]] void throw_errno(std::string_view doing);

// Runs a system call again after EINTR. Returns its result, which may be -1.
template <class Call>
auto retry(const Call& call) {
  auto result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

template <class Result>
Result check(Result result, std::string_view doing) {
  if (result < 0) throw_errno(doing);
  return result;
}

// Owns a descriptor, which is closed on exec.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int number);
  Fd(Fd&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Fd& operator=(Fd&& other) noexcept;
  Fd(const Fd&) = delete;
  Fd& operator=(const Fd&) = delete;
  ~Fd();

  [[nodiscard]] int get() const { return number_; }
  explicit operator bool() const { return number_ >= 0; }
  [[nodiscard]] Fd duplicate() const;
  // For a new owner.
  [[nodiscard]] int release();

  // For a forked child, which must not keep its parent's descriptors alive. The Fd objects that the
  // child inherited must then never be destroyed.
  static void close_all();

 private:
  int number_ = -1;
};

// A flag that one thread or process raises and another can poll for.
class Event {
 public:
  Event();
  explicit Event(Fd fd) : fd_(std::move(fd)) {}

  void raise() const;
  void clear() const;
  [[nodiscard]] const Fd& fd() const { return fd_; }

 private:
  Fd fd_;
};

Fd duplicate(int fd);

// Blocks, even if another program has made the terminal non-blocking. False, with errno, if it fails.
bool write_all(int fd, std::string_view bytes);

// The last bytes of an open file.
std::string read_end(const Fd& file, std::size_t most);

// The whole of a small file, or nothing if it cannot be read.
std::optional<std::string> read_file(const std::string& path);

}  // namespace shoal::sys
