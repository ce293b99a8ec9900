// Writing to stdout and stderr without blocking, since a terminal or a pipe may stall for ever. Thread-safe.
#pragma once

#include <string_view>

#include "shoal/base/clock.h"

namespace shoal::sys {

// As log(), but never blocks. In a notebook, stderr is a pipe that a Python thread drains, so a writer that
// holds the GIL, or a lock that such a thread wants, would wait for ever.
void report(std::string_view line);

// For the agent, which writes much, and may later be unable to start a thread.
void keep_stdio_writer();
// Leaves the text to that thread. False, with the text dropped, if too much is unwritten.
bool buffer_stdio(int fd, std::string_view text);

// Waits until all of both has been written.
void flush_stdio(Time deadline = kNever);

}  // namespace shoal::sys
