#include "shoal/agent/oom_watch.h"

#include <sstream>

#include "shoal/base/limits.h"
#include "shoal/sys/cgroup.h"
#include "shoal/sys/process.h"
#include "shoal/sys/resources.h"

namespace shoal::agent {
namespace {

constexpr const char* kKey = "oom_kill ";

bool is_outside_run(pid_t pid, pid_t driver) {
  while (pid != driver) {
    const auto status = sys::status_of(pid);
    if (status.is_gone()) return false;  // as the one that was killed is
    if (status.parent == 0) return true;
    pid = status.parent;
  }
  return false;
}

}  // namespace

OomWatch::OomWatch(pid_t driver, const std::string& root)
    : driver_(driver), file_(sys::oom_counter_file(root)), count_(sys::number_in(file_, kKey).value_or(0)) {}

void OomWatch::look(Time now) {
  for (const std::uint64_t count = sys::number_in(file_, kKey).value_or(0); count_ < count; ++count_)
    unclaimed_.push_back(now);
  while (!unclaimed_.empty() && now - unclaimed_.front() > limits::kOomMemory) unclaimed_.pop_front();
}

OomWatch::Verdict OomWatch::claim(Time now) {
  look(now);
  if (unclaimed_.empty()) return Verdict::kNo;
  unclaimed_.pop_front();
  return counts_this_run_alone() ? Verdict::kYes : Verdict::kProbably;
}

bool OomWatch::counts_this_run_alone() const {
  const auto listed = sys::read_file(file_.substr(0, file_.rfind('/')) + "/cgroup.procs");
  std::istringstream pids(listed.value_or(""));
  for (pid_t pid = 0; pids >> pid;) {
    if (is_outside_run(pid, driver_)) return false;
  }
  return listed.has_value();
}

}  // namespace shoal::agent
