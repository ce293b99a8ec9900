// A run's state as JSON: the answer to `shoal status` and `shoal doctor`, and the file state.json.
// docs/architecture.md gives the format.
#pragma once

#include <optional>
#include <string>

#include "shoal/agent/crew.h"
#include "shoal/agent/examination.h"
#include "shoal/agent/outposts.h"

namespace shoal::agent {

using Survey = std::vector<rpc::CallSurvey>;

struct PhaseOfWorker {
  const char* name;
  Time since;
  std::string detail;
};

PhaseOfWorker phase_of(const Child& child);

std::vector<JsonObject> json_of_workers(const Crew& crew, const Examination* examination, Time now);

// `ending` is how the run ended, if it has.
std::string snapshot(const Subject& driver, const Crew& crew, const Outposts& outposts,
                     const Examination* examination, const std::optional<Survey>& calls,
                     const std::optional<std::string>& ending, Time now);

}  // namespace shoal::agent
