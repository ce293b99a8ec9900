#pragma once

#include <map>
#include <optional>
#include <vector>

#include "shoal/agent/stack_source.h"
#include "shoal/rpc/survey.h"
#include "shoal/sys/process.h"

namespace shoal::agent {

// A close look at every process, in steps, so that the agent goes on meanwhile: first whether each uses the
// CPU, before a signal disturbs it; then its stacks, and whether its main thread gets to run Python.
class Examination {
 public:
  struct Finding {
    double cores = 0;       // its CPU use over all threads
    bool runnable = false;  // its main thread, both times, which on a crowded machine says more
    bool hogs_gil = false;  // its main thread holds the GIL and does not come back to Python
    StackDump stacks{};

    void add_to(JsonObject& json, FrameNumbers* written = nullptr) const;
  };

  Examination(const StackSources& processes, Time now);

  // Returns when to come again, or kNever when it is done.
  Time advance(const StackSources& processes, Time now);
  void set_calls(std::vector<rpc::CallSurvey> calls) { calls_ = std::move(calls); }

  [[nodiscard]] Time began() const { return began_; }
  [[nodiscard]] const Finding* finding(rpc::WorkerId worker) const;
  // Nothing if the driver did not answer.
  [[nodiscard]] const std::optional<std::vector<rpc::CallSurvey>>& calls() const { return calls_; }

 private:
  struct Entry {
    Finding finding{};
    Duration cpu{};  // at the last step
    bool is_open = false;
    Time dumped_at = kNever;
  };

  void ask_for_stacks(const StackSource& process, Entry& entry, Time now) const;
  static void read_stacks(const StackSource& process, Entry& entry, Time now);

  Time began_;
  Time asked_at_ = kNever;
  std::map<rpc::WorkerId, Entry> entries_;
  std::optional<std::vector<rpc::CallSurvey>> calls_;
};

}  // namespace shoal::agent
