#include "shoal/agent/stack_source.h"

#include <unistd.h>

#include "shoal/base/limits.h"
#include "shoal/recorder/signals.h"
#include "shoal/sys/process.h"

namespace shoal::agent {

StackSource::StackSource(pid_t pid, sys::Fd stack_file, std::string package)
    : pid_(pid), stack_file_(std::move(stack_file)), package_(std::move(package)) {}

bool StackSource::ask_for_stacks() const {
  const pid_t asked = pid();
  const auto status = sys::status_of(asked);
  // One that is exiting may have left its crash in the file.
  return !status.is_gone() && !status.exiting && ::ftruncate(stack_file_.get(), 0) == 0 &&
         !status.is_stopped() && sys::signal_if_handled(asked, recorder::stack_signal());
}

StackDump StackSource::stacks() const {
  // From the end, where the main thread and the marks are.
  return parse_stacks(sys::read_end(stack_file_, limits::kStackFileBytes), package_);
}

}  // namespace shoal::agent
