#include "shoal/sys/fd.h"

#include <fcntl.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <system_error>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/sys/poller.h"
#include "shoal/sys/shortage.h"

namespace shoal::sys {
namespace {

// One bit for each descriptor that an Fd owns. No lock, since a fork may come at any moment.
constexpr std::size_t kTrackedDescriptors = 1U << 20U;
std::array<std::atomic<std::uint64_t>, kTrackedDescriptors / 64> owned;

void track(int number, bool is_owned) {
  const auto index = static_cast<std::size_t>(number);
  if (index >= kTrackedDescriptors) return;
  const std::uint64_t bit = std::uint64_t{1} << (index % 64);
  if (is_owned) {
    owned[index / 64].fetch_or(bit);
  } else {
    owned[index / 64].fetch_and(~bit);
  }
}

}  // namespace

void throw_errno(std::string_view doing) {
  const int code = errno;
  std::string text = concat("could not ", doing, ": ", std::generic_category().message(code));
  if (code == EMFILE) text += concat(". ", descriptor_limit(::getpid()));
  if (code == EAGAIN && doing.starts_with("start a ")) text += concat(". ", thread_limits(::getpid()));
  throw Error(text);
}

Fd::Fd(int number) : number_(number) {
  check(::fcntl(number, F_SETFD, FD_CLOEXEC), "take over a descriptor");
  track(number, true);
}

Fd& Fd::operator=(Fd&& other) noexcept {
  Fd taken(std::move(other));
  std::swap(number_, taken.number_);
  return *this;
}

Fd::~Fd() {
  if (number_ >= 0) ::close(release());
}

int Fd::release() {
  track(number_, false);
  return std::exchange(number_, -1);
}

Fd duplicate(int fd) { return Fd(check(::fcntl(fd, F_DUPFD_CLOEXEC, 0), "duplicate a descriptor")); }

Fd Fd::duplicate() const { return sys::duplicate(number_); }

void Fd::close_all() {
  for (std::size_t word = 0; word < owned.size(); ++word) {
    if (owned[word].load() == 0) continue;
    for (std::uint64_t bits = owned[word].exchange(0); bits != 0; bits &= bits - 1) {
      ::close(static_cast<int>(word * 64) + std::countr_zero(bits));
    }
  }
}

Event::Event() : fd_(check(::eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK), "create an eventfd")) {}

void Event::raise() const { ::eventfd_write(fd_.get(), 1); }

void Event::clear() const {
  eventfd_t count = 0;
  ::eventfd_read(fd_.get(), &count);
}

bool write_all(int fd, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = retry([&] { return ::write(fd, bytes.data(), bytes.size()); });
    if (written < 0 && errno != EAGAIN) return false;
    if (written < 0) wait_for(fd, POLLOUT, kNever);
    if (written > 0) bytes.remove_prefix(static_cast<std::size_t>(written));
  }
  return true;
}

std::string read_end(const Fd& file, std::size_t most) {
  const off_t end = std::max<off_t>(0, ::lseek(file.get(), 0, SEEK_END));
  std::string text(std::min(static_cast<std::size_t>(end), most), '\0');
  const ssize_t read = ::pread(file.get(), text.data(), text.size(), end - std::ssize(text));
  text.resize(static_cast<std::size_t>(std::max<ssize_t>(0, read)));
  return text;
}

std::optional<std::string> read_file(const std::string& path) {
  const int number = ::open(path.c_str(), O_RDONLY | O_CLOEXEC);
  if (number < 0) return std::nullopt;
  const Fd file(number);
  std::string text;
  std::array<char, 4096> chunk{};
  while (true) {
    const ssize_t size = retry([&] { return ::read(file.get(), chunk.data(), chunk.size()); });
    if (size < 0) return std::nullopt;
    if (size == 0) return text;
    text.append(chunk.data(), static_cast<std::size_t>(size));
  }
}

}  // namespace shoal::sys
