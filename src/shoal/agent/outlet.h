#pragma once

#include <memory>
#include <string>
#include <thread>

#include "shoal/base/clock.h"

namespace shoal::agent {

// The agent's stdout and stderr. A thread does the writing, since a terminal or a pipe may stall for ever.
class Outlet {
 public:
  Outlet();
  Outlet(const Outlet&) = delete;
  Outlet& operator=(const Outlet&) = delete;
  // Waits limits::kLastOutput at most for what is unwritten.
  ~Outlet();

  // False, with the text dropped, if too much is unwritten.
  bool write(int fd, std::string_view text);

 private:
  struct Queue;

  std::shared_ptr<Queue> queue_;
  std::thread writer_;
};

}  // namespace shoal::agent
