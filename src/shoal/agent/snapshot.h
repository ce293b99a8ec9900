// A run's state as JSON: the answer to `shoal status` and `shoal doctor`, and the file state.json.
// docs/run-folder.md gives the format.
#pragma once

#include <optional>
#include <string>

#include "shoal/agent/agent_links.h"
#include "shoal/agent/examination.h"
#include "shoal/agent/worker_table.h"

namespace shoal::agent {

using Survey = std::vector<rpc::CallSurvey>;

struct PhaseOfWorker {
  const char* name;
  Time since;
  std::string detail;
};

PhaseOfWorker phase_of(const Child& child);

std::vector<JsonObject> json_of_workers(const WorkerTable& table, const Examination* examination, Time now);

// `ending` is how the run ended, if it has.
std::string snapshot(const TrackedProcess& driver, const WorkerTable& table, const RemoteAgents& remotes,
                     const Examination* examination, const std::optional<Survey>& calls,
                     const std::optional<std::string>& ending, Time now);

}  // namespace shoal::agent
