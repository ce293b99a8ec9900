#include "shoal/sys/rolling_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/sys/fd.h"
#include "shoal/sys/report.h"

namespace shoal::sys {
namespace {

void write_to(const std::string& path, int mode, std::string_view bytes) {
  const std::string doing = "write " + path;
  const Fd file(check(::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | mode, 0600), doing));
  if (!write_all(file.get(), bytes)) throw_errno(doing);
}

void cut_to(const std::string& path, std::size_t size) {
  const int result = ::truncate(path.c_str(), static_cast<off_t>(size));
  if (size > 0) check(result, "write " + path);  // or it may never have been made
}

// A full disk would otherwise be reported for every file of every worker.
void report_once(const Error& error) {
  static std::atomic<bool> reported = false;
  if (!reported.exchange(true)) report(concat(error.what(), ". The run goes on, with gaps in its records."));
}

std::function<void(const RollingFile::Change&)>& diversion() {
  static std::function<void(const RollingFile::Change&)> elsewhere;
  return elsewhere;
}

}  // namespace

void RollingFile::divert(std::function<void(const Change&)> elsewhere) { diversion() = std::move(elsewhere); }

void RollingFile::append(std::string_view bytes, std::string_view tail) {
  if (bytes.empty() && tail.empty()) return;
  if (diversion()) {
    diversion()({.path = path_, .limit = limit_, .header = header_, .bytes = std::string(bytes)});
    return;
  }
  try {
    if (is_torn_) cut_to(path_, size_);
    is_torn_ = false;
    if (size_ > 0 && size_ + bytes.size() > limit_) {
      check(std::rename(path_.c_str(), (path_ + ".old").c_str()), "write " + path_);
      size_ = 0;
    }
    const std::string whole = concat(size_ == 0 ? header_ : "", bytes, tail);
    write_to(path_, O_APPEND, whole);
    size_ += whole.size() - tail.size();
    is_torn_ = !tail.empty();
  } catch (const Error& error) {
    is_torn_ = true;
    report_once(error);
  }
}

void RollingFile::remove(const std::string& path) {
  if (diversion()) diversion()({.path = path});
  ::unlink(path.c_str());
  ::unlink((path + ".old").c_str());
}

void replace_file(const std::string& path, std::string_view text) {
  try {
    write_to(path + ".new", O_TRUNC, text);
    check(std::rename((path + ".new").c_str(), path.c_str()), "write " + path);
  } catch (const Error& error) {
    report_once(error);
  }
}

}  // namespace shoal::sys
