// Puts a worker's death into words: what happened, where, and what to do.
#pragma once

#include <sys/types.h>

#include <deque>
#include <string>

#include "shoal/agent/oom_watch.h"
#include "shoal/recorder/board.h"

namespace shoal::agent {

struct DeathFacts {
  pid_t pid = 0;
  int signal = 0;
  int code = 0;
  recorder::Activity activity{};
  Time time{};
  std::string last_line{};
  std::deque<std::string> errors{};  // the end of stderr
  Time last_error_time{};
  std::string shortage{};  // the limit that stderr shows it to have met
  std::uint64_t peak_bytes = 0;
  OomWatch::Verdict out_of_memory = OomWatch::Verdict::kNo;
  // Set if the agent ended it, in place of what the signal would suggest.
  std::string how{};
  std::string hint{};
};

// "(pid 4127) was killed by SIGSEGV during step(), call 418.", and indented lines of evidence.
std::string death_cause(const DeathFacts& facts);

}  // namespace shoal::agent
