#pragma once

namespace shoal::sys {

// Has this thread, and those that it starts, take memory from that node for as long as it has any. A policy
// that is already set stays. So does the default if the kernel refuses, as it does under Docker's seccomp
// profile, or for a node with no memory that this process may use.
void prefer_memory_of(unsigned node);

}  // namespace shoal::sys
