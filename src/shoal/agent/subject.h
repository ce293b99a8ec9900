#pragma once

#include <sys/types.h>

#include <map>
#include <string>
#include <vector>

#include "shoal/agent/examinee.h"
#include "shoal/recorder/drain.h"

namespace shoal::agent {

// A process whose recorder and stack file the agent holds: the driver, or a worker.
class Subject final : public Examinee {
 public:
  // Takes what it needs from `fds`, which are in the order of rpc::WorkerFd.
  Subject(pid_t pid, std::vector<sys::Fd>& fds, std::string record_path, std::string package);

  // Of the Python process, once a wrapper has started one.
  [[nodiscard]] pid_t pid() const override;
  [[nodiscard]] const recorder::Board& board() const { return record_.recorder().board(); }
  [[nodiscard]] std::uint64_t progress() const { return record_.recorder().progress(); }
  void drain_record() { record_.run(); }

 private:
  mutable pid_t python_;
  recorder::Drain record_;
};

using Subjects = std::map<rpc::WorkerId, const Subject*>;

inline Examinees examinees(const Subjects& subjects) { return {subjects.begin(), subjects.end()}; }

}  // namespace shoal::agent
