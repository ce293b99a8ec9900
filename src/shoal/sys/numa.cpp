#include "shoal/sys/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdint>
#include <limits>
#include <vector>

namespace shoal::sys {

void prefer_memory_of(unsigned node) {
  int policy = MPOL_DEFAULT;
  if (::syscall(SYS_get_mempolicy, &policy, nullptr, 0UL, nullptr, 0UL) != 0 || policy != MPOL_DEFAULT)
    return;
  constexpr unsigned kBits = std::numeric_limits<std::uint64_t>::digits;
  std::vector<std::uint64_t> mask((node / kBits) + 1);
  mask.back() = std::uint64_t{1} << (node % kBits);
  // The kernel reads one bit fewer than it is told.
  ::syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.data(), (mask.size() * kBits) + 1);
}

}  // namespace shoal::sys
