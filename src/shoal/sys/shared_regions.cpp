#include "shoal/sys/shared_regions.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include <filesystem>
#include <map>
#include <sstream>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::sys {
namespace {

// By device and inode.
std::map<std::pair<std::uint64_t, std::uint64_t>, int> open_files() {
  std::map<std::pair<std::uint64_t, std::uint64_t>, int> files;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd", ignored)) {
    const int fd = std::stoi(entry.path().filename());
    if (struct stat file{}; ::fstat(fd, &file) == 0 && S_ISREG(file.st_mode))
      files.try_emplace({file.st_dev, file.st_ino}, fd);
  }
  return files;
}

}  // namespace

std::vector<SharedRegion> shared_regions() {
  const std::string maps = read_file("/proc/self/maps").value_or("");
  const auto files = open_files();
  std::vector<SharedRegion> regions;
  // From: 7f12a000-7f12c000 rw-s 00001000 00:01 2051 /memfd:name
  for (std::size_t line = 0; line < maps.size(); line = maps.find('\n', line) + 1) {
    const std::size_t permissions = maps.find(' ', line) + 1;
    if (maps.at(permissions + 3) != 's') continue;
    std::istringstream words(maps.substr(line, maps.find('\n', line) - line));
    SharedRegion region;
    std::uintptr_t end = 0;
    unsigned major = 0;
    unsigned minor = 0;
    char separator = 0;
    std::string skipped;
    words >> std::hex >> region.start >> separator >> end >> skipped >> region.range.offset >> major >>
        separator >> minor >> std::dec >> region.range.inode;
    region.range.device = makedev(major, minor);
    region.range.size = end - region.start;
    if (const auto file = files.find({region.range.device, region.range.inode});
        words && file != files.end()) {
      region.range.fd = file->second;
      regions.push_back(region);
    }
  }
  return regions;
}

Fd open_file_of(pid_t pid, int fd, int access) {
  const std::string path = concat("/proc/", pid, "/fd/", fd);
  // The number may by now be a pipe's or a terminal's, which even opening would disturb.
  struct stat file{};
  check(::stat(path.c_str(), &file), "open " + path);
  if (!S_ISREG(file.st_mode)) throw Error(concat(path, " is no longer shared memory"));
  return Fd(check(::open(path.c_str(), access | O_CLOEXEC), "open " + path));
}

Mapping map_to_read(pid_t pid, const FileRange& range) {
  const Fd file = open_file_of(pid, range.fd, O_RDONLY);
  if (struct stat found{};
      ::fstat(file.get(), &found) != 0 || found.st_dev != range.device || found.st_ino != range.inode)
    throw Error(concat("process ", pid, " has closed its shared memory"));
  return {file, range.offset, range.size, Mapping::Writes::kNone};
}

}  // namespace shoal::sys
