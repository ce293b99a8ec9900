#pragma once

#include <string_view>

namespace shoal::sys {

// As log(), but never blocks. In a notebook, stderr is a pipe that a Python thread drains, so a writer that
// holds the GIL, or a lock that such a thread wants, would wait for ever. Thread-safe.
void report(std::string_view line);

// Waits until all that was reported has been written.
void flush_reports();

}  // namespace shoal::sys
