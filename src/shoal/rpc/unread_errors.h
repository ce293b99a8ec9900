#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "shoal/rpc/messages.h"

namespace shoal::rpc {

// The failed calls of a run whose errors no process has read. One reading serves all that a worker's end
// failed.
class UnreadErrors {
 public:
  struct Entry {
    CallId call = 0;
    WorkerId ends_worker = kDriver;
    std::string line{};
  };

  void add(Entry entry);
  void on(const ErrorRead& message);
  void forgive(CallId call) { entries_.erase(call); }
  void forgive_calls_of(WorkerId caller);
  // One for each cause.
  [[nodiscard]] std::vector<Entry> list() const;

 private:
  std::map<CallId, Entry> entries_;
  std::set<WorkerId> read_ends_;
};

}  // namespace shoal::rpc
