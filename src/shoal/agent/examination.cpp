#include "shoal/agent/examination.h"

#include "shoal/base/limits.h"

namespace shoal::agent {
namespace {

bool is_runnable(pid_t pid) { return sys::status_of(pid).state == 'R'; }

}  // namespace

void Examination::Finding::add_to(JsonObject& json, FrameNumbers* written) const {
  stacks.add_to(json.add("cores", cores).add("runnable", runnable).add("hogs_gil", hogs_gil), written);
}

Examination::Examination(const StackSources& processes, Time now) : began_(now) {
  for (const auto& [worker, process] : processes) {
    entries_[worker] = {.finding = {.runnable = is_runnable(process->pid())},
                        .cpu = sys::cpu_time_of(process->pid())};
  }
}

const Examination::Finding* Examination::finding(rpc::WorkerId worker) const {
  const auto found = entries_.find(worker);
  return found == entries_.end() ? nullptr : &found->second.finding;
}

Time Examination::advance(const StackSources& processes, Time now) {
  if (now < began_ + limits::kCpuSample) return began_ + limits::kCpuSample;
  bool waits = false;
  for (auto& [worker, entry] : entries_) {
    const auto process = processes.find(worker);
    if (process == processes.end()) continue;
    if (asked_at_ == kNever) {
      ask_for_stacks(*process->second, entry, now);
    } else if (entry.is_open) {
      read_stacks(*process->second, entry, now);
    }
    waits = waits || entry.is_open;
  }
  if (asked_at_ == kNever) asked_at_ = now;
  return (waits || !calls_) && now < asked_at_ + limits::kStackWait ? now + limits::kStackPoll : kNever;
}

void Examination::ask_for_stacks(const StackSource& process, Entry& entry, Time now) const {
  entry.finding.cores = seconds_in(sys::cpu_time_of(process.pid()) - entry.cpu) / seconds_in(now - began_);
  entry.finding.runnable = entry.finding.runnable && is_runnable(process.pid());
  entry.is_open = process.ask_for_stacks();
}

void Examination::read_stacks(const StackSource& process, Entry& entry, Time now) {
  const StackDump& stacks = entry.finding.stacks = process.stacks();
  if (stacks.runs_python) entry.is_open = false;
  if (!stacks.holds_gil || stacks.runs_python) return;
  if (entry.dumped_at == kNever) {
    entry.dumped_at = now;
    entry.cpu = sys::cpu_time_of(process.pid());
  }
  if (now < entry.dumped_at + limits::kPythonWait) return;
  // On a crowded machine it may simply not have had a core since.
  if (is_runnable(process.pid()) && sys::cpu_time_of(process.pid()) - entry.cpu < limits::kStackPoll) return;
  entry.finding.hogs_gil = *stacks.holds_gil;
  entry.is_open = false;
}

}  // namespace shoal::agent
