#pragma once

#include <map>
#include <string>

#include "shoal/agent/gpu_watch.h"
#include "shoal/agent/worker_table.h"
#include "shoal/sys/rolling_file.h"

namespace shoal::agent {

// Keeps a line of what each mesh uses of this host, less and less often as the run ages.
// docs/run-folder.md gives the format.
class UsageLog {
 public:
  UsageLog(const std::string& folder, rpc::HostId host, Time now);

  // `driver` is null on other hosts.
  void note(const TrackedProcess* driver, const WorkerTable& table, Duration clock_offset, Time now);

 private:
  sys::RollingFile file_;
  GpuWatch gpus_;
  Time began_;
  Time noted_at_;
  Time next_;
  std::map<rpc::WorkerId, Duration> cpu_;  // as last noted
};

}  // namespace shoal::agent
