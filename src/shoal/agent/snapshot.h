// A run's state as JSON: the answer to `shoal status` and `shoal doctor`, and the file state.json.
// docs/run-folder.md gives the format.
#pragma once

#include <optional>
#include <string>

#include "shoal/agent/examination.h"
#include "shoal/agent/host_supervisor.h"
#include "shoal/agent/remote_agents.h"
#include "shoal/agent/serving_record.h"

namespace shoal::agent {

using CallSurveys = std::vector<rpc::CallSurvey>;

struct PhaseOfWorker {
  const char* name;
  Time since;
  std::string detail;
};

PhaseOfWorker phase_of(const Child& child);

std::vector<JsonObject> json_of_workers(const WorkerTable& table, const Examination* examination, Time now);

std::string snapshot(HostSupervisor& host, const RemoteAgents& remotes, const ServingRecord& serving,
                     Time now, const std::optional<CallSurveys>& calls = {},
                     const Examination* examination = nullptr);

}  // namespace shoal::agent
