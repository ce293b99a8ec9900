#include "shoal/agent/subject.h"

#include "shoal/rpc/agent_messages.h"

namespace shoal::agent {

Subject::Subject(pid_t pid, std::vector<sys::Fd>& fds, std::string record_path, std::string package)
    : Examinee(pid, rpc::take(fds, rpc::WorkerFd::kStacks), std::move(package)),
      python_(pid),
      record_(rpc::take(fds, rpc::WorkerFd::kRecorder), std::move(record_path)) {}

pid_t Subject::pid() const {
  // From another namespace, the number would name a stranger.
  if (const pid_t told = board().pid.load();
      told != 0 && told != python_ && sys::descends_from(told, python_))
    python_ = told;
  return python_;
}

}  // namespace shoal::agent
