// Notices waits that have gone on for long, so that none is silent.
#pragma once

#include <map>
#include <string>

#include "shoal/agent/tracked_process.h"
#include "shoal/agent/worker_table.h"

namespace shoal::agent {

// What shows whether a process is getting anywhere.
struct ProgressNote {
  rpc::WorkerId worker = 0;
  std::uint64_t progress = 0;
  rpc::CallId call = 0;
  rpc::CallId waiting_for = 0;
  bool is_busy = false;
  bool at_breakpoint = false;
  pid_t pid = 0;  // only on its own host
  static auto fields(auto& self) {
    return std::tie(self.worker, self.progress, self.call, self.waiting_for, self.is_busy,
                    self.at_breakpoint);
  }
};

std::vector<ProgressNote> progress_notes_of(const TrackedProcesses& processes);

// A run has stalled if a busy or stopped worker has got nowhere for a time, or if no process has.
class StallWatch {
 public:
  // True once for each stall, or if it `repeats`, each time that its patience runs out.
  bool has_stalled(const std::vector<ProgressNote>& notes, Duration patience, Time now, bool repeats = false);

 private:
  struct LastChange {
    std::uint64_t progress = 0;
    Time since{};
    bool reported = false;
  };

  std::map<rpc::WorkerId, LastChange> changes_;
  Time last_report_;
};

// How far a worker's start has come.
struct StartStage {
  std::string mesh{};
  std::uint32_t rank = 0;
  std::int64_t age_ns = 0;
  std::string doing{};

  [[nodiscard]] bool is_ready() const { return doing.empty(); }
  static auto fields(auto& self) { return std::tie(self.mesh, self.rank, self.age_ns, self.doing); }
};

std::vector<StartStage> stages_of(const WorkerTable& table, Time now);

// Says what a slow mesh's ranks are doing, until all are constructed.
class StartWatch {
 public:
  void act(const std::vector<StartStage>& stages, Console& console, Time now);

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
