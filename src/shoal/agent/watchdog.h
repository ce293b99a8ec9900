// Notices waits that have gone on for long, so that none is silent.
#pragma once

#include <map>
#include <string>

#include "shoal/agent/crew.h"
#include "shoal/agent/examination.h"

namespace shoal::agent {

// A run has stalled if a busy or stopped worker has got nowhere for a time, or if no process has.
class StallWatch {
 public:
  // True once for each stall.
  bool has_stalled(const Subjects& subjects, Duration patience, Time now);

 private:
  struct Mark {
    std::uint64_t progress = 0;
    Time since{};
    bool reported = false;
  };

  std::map<rpc::WorkerId, Mark> marks_;
  Time last_report_;
};

// Says what a slow mesh's ranks are doing, until all are constructed.
class StartWatch {
 public:
  void act(const Crew& crew, Console& console, Time now);

 private:
  struct Start {
    Time began;
    Time next_line;
    Duration interval = limits::kSlowStart;
    bool spoken_of = false;
  };

  std::map<std::string, Start> starts_;
};

}  // namespace shoal::agent
