#pragma once

#include <memory>
#include <string>
#include <thread>

#include "shoal/base/clock.h"

namespace shoal::agent {

// The agent's stdout and stderr. A thread does the writing, since a terminal or a pipe may stall for ever.
class StdioWriter {
 public:
  StdioWriter();
  StdioWriter(const StdioWriter&) = delete;
  StdioWriter& operator=(const StdioWriter&) = delete;
  // Waits limits::kLastOutput at most for what is unwritten.
  ~StdioWriter();

  // False, with the text dropped, if too much is unwritten.
  bool write(int fd, std::string_view text);

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
  std::thread writer_;
};

}  // namespace shoal::agent
