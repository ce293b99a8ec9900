#include "shoal/agent/subject.h"

#include <unistd.h>

#include <algorithm>

#include "shoal/recorder/signals.h"
#include "shoal/rpc/agent_messages.h"

namespace shoal::agent {

Subject::Subject(pid_t pid, std::vector<sys::Fd>& fds, std::string record_path, std::string package)
    : pid_(pid),
      record_(rpc::take(fds, rpc::WorkerFd::kRecorder), std::move(record_path)),
      stack_file_(rpc::take(fds, rpc::WorkerFd::kStacks)),
      package_(std::move(package)) {}

bool Subject::ask_for_stacks() const {
  const auto status = sys::status_of(pid_);
  // One that is exiting may have left its crash in the file.
  return status && !status->exiting && ::ftruncate(stack_file_.get(), 0) == 0 && !status->is_stopped() &&
         sys::signal_if_handled(pid_, recorder::stack_signal());
}

StackDump Subject::stacks() const {
  // From the end, where the main thread and the marks are.
  const off_t end = std::max<off_t>(0, ::lseek(stack_file_.get(), 0, SEEK_END));
  const off_t size = std::min<off_t>(end, limits::kStackFileBytes);
  std::string text(static_cast<std::size_t>(size), '\0');
  const ssize_t read = ::pread(stack_file_.get(), text.data(), text.size(), end - size);
  text.resize(static_cast<std::size_t>(std::max<ssize_t>(0, read)));
  return parse_stacks(text, package_);
}

}  // namespace shoal::agent
