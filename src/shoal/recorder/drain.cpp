#include "shoal/recorder/drain.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <span>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::recorder {

Drain::Drain(const sys::Fd& memory, std::string path, std::size_t file_limit)
    : recorder_(memory), path_(std::move(path)), file_limit_(file_limit) {}

void Drain::run() {
  if (broken_) return;
  try {
    if (const auto events = recorder_.read_new(); !events.empty()) append(events);
  } catch (const Error& error) {
    broken_ = true;
    log(concat(error.what(), ". The run goes on without this record."));
  }
}

void Drain::append(const std::vector<Event>& events) {
  const std::string doing = "write " + path_;
  if (file_bytes_ >= file_limit_) {
    sys::check(std::rename(path_.c_str(), (path_ + ".old").c_str()), doing);
    file_bytes_ = 0;
  }
  const sys::Fd file(
      sys::check(::open(path_.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600), doing));
  const auto write = [&](std::span<const std::byte> bytes) {
    file_bytes_ += bytes.size();
    while (!bytes.empty()) {
      const auto written = sys::retry([&] { return ::write(file.get(), bytes.data(), bytes.size()); });
      bytes = bytes.subspan(static_cast<std::size_t>(sys::check(written, doing)));
    }
  };
  if (const FileHeader header; file_bytes_ == 0) write(std::as_bytes(std::span(&header, 1)));
  write(std::as_bytes(std::span(events)));
}

}  // namespace shoal::recorder
