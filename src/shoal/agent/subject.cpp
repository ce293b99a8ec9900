#include "shoal/agent/subject.h"

#include <unistd.h>

#include "shoal/recorder/signals.h"
#include "shoal/rpc/agent_messages.h"

namespace shoal::agent {

Subject::Subject(pid_t pid, std::vector<sys::Fd>& fds, std::string record_path, std::string package)
    : pid_(pid),
      record_(rpc::take(fds, rpc::WorkerFd::kRecorder), std::move(record_path)),
      stack_file_(rpc::take(fds, rpc::WorkerFd::kStacks)),
      package_(std::move(package)) {}

pid_t Subject::pid() const {
  // From another namespace, the number would name a stranger.
  if (const pid_t told = board().pid.load(); told != 0 && told != pid_ && sys::descends_from(told, pid_))
    pid_ = told;
  return pid_;
}

bool Subject::ask_for_stacks() const {
  const auto status = sys::status_of(pid());
  // One that is exiting may have left its crash in the file.
  return status && !status->exiting && ::ftruncate(stack_file_.get(), 0) == 0 && !status->is_stopped() &&
         sys::signal_if_handled(pid_, recorder::stack_signal());
}

StackDump Subject::stacks() const {
  // From the end, where the main thread and the marks are.
  return parse_stacks(sys::read_end(stack_file_, limits::kStackFileBytes), package_);
}

}  // namespace shoal::agent
