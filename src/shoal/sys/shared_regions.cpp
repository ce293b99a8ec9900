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

// Without opening it: the number may by now be a pipe's or a terminal's, which even that would disturb.
Fd hold_file_of(pid_t pid, int fd) {
  const std::string path = concat("/proc/", pid, "/fd/", fd);
  return Fd(check(::open(path.c_str(), O_PATH | O_CLOEXEC), "open " + path));
}

std::string path_of(const Fd& held) { return concat("/proc/self/fd/", held.get()); }

// The very file that was checked, whatever its owner has done with the number since.
Fd reopen(const Fd& held, int access) {
  return Fd(check(::open(path_of(held).c_str(), access | O_CLOEXEC), "open another process's shared memory"));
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

Fd open_memory_file_of(pid_t pid, int fd, std::string_view name) {
  const Fd held = hold_file_of(pid, fd);
  std::error_code ignored;
  const std::string target = std::filesystem::read_symlink(path_of(held), ignored);
  if (target != concat("/memfd:", name, " (deleted)") && target != concat("/memfd:", name))
    throw Error(concat("descriptor ", fd, " of process ", pid, " is not Shoal's shared memory"));
  return reopen(held, O_RDWR);
}

Mapping map_to_read(pid_t pid, const FileRange& range) {
  const Fd held = hold_file_of(pid, range.fd);
  if (struct stat found{}; ::fstat(held.get(), &found) != 0 || !S_ISREG(found.st_mode) ||
                           found.st_dev != range.device || found.st_ino != range.inode)
    throw Error(concat("process ", pid, " has closed its shared memory"));
  return {reopen(held, O_RDONLY), range.offset, range.size, Mapping::Writes::kNone};
}

}  // namespace shoal::sys
