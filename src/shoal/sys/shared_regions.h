// Memory that another process of the same user can map, by way of /proc. Unlike process_vm_readv, that is
// allowed under Yama and under containers' usual seccomp rules.
#pragma once

#include <sys/types.h>

#include <compare>
#include <cstdint>
#include <string_view>
#include <tuple>
#include <vector>

#include "shoal/sys/fd.h"
#include "shoal/sys/mapping.h"

namespace shoal::sys {

// A range of a file that some process has open.
struct FileRange {
  std::int32_t fd = -1;
  std::uint64_t device = 0;
  std::uint64_t inode = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  auto operator<=>(const FileRange&) const = default;
  static auto fields(auto& self) {
    return std::tie(self.fd, self.device, self.inode, self.offset, self.size);
  }
};

struct SharedRegion {
  std::uintptr_t start = 0;
  FileRange range{};
};

// This process's shared mappings of regular files that it still has open, in the order of their addresses.
std::vector<SharedRegion> shared_regions();

// These throw an Error if the process is gone, or is not this one's to look into.
// To write, and so only if it is a memory_file() of that name.
Fd open_memory_file_of(pid_t pid, int fd, std::string_view name);
// Any regular file, since tensors' memory is not Shoal's. The range must come from that process itself.
Mapping map_to_read(pid_t pid, const FileRange& range);

}  // namespace shoal::sys
