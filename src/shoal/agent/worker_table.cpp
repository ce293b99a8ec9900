#include "shoal/agent/worker_table.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::agent {

void WorkerTable::add(rpc::StartWorker order, std::vector<sys::Fd> fds, Time now) {
  const rpc::WorkerId worker = order.worker;
  ++changes_;
  most_present_ = std::max(most_present_, present_.size() + 1);
  Child child(std::move(order), std::move(fds), *options_, now);
  start_if_free(present_.emplace(worker, std::move(child)).first->second, now);
}

bool WorkerTable::is_gone(rpc::WorkerId worker) const {
  return !present_.contains(worker) && !leftovers_.contains(worker);
}

std::shared_ptr<SetupProcess> WorkerTable::setup_for(const sys::Command& command) {
  std::erase_if(setups_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<SetupProcess>& known = setups_[command];
  std::shared_ptr<SetupProcess> setup = known.lock();
  if (!setup || setup->pid() == 0) known = setup = std::make_shared<SetupProcess>(command);
  return setup;
}

bool WorkerTable::is_prepared(Child& child) {
  const rpc::Launch& launch = child.order().launch;
  if (child.setup() != nullptr && child.setup_task() == launch.builder.doing && child.setup()->pid() != 0)
    return false;
  const bool is_built =
      launch.builder.command.arguments.empty() || ::access(launch.interpreter.c_str(), F_OK) == 0;
  const rpc::Preparation& step = is_built ? launch.fork_server : launch.builder;
  if (step.command.arguments.empty()) {
    child.wait_for(nullptr, "");
    return true;
  }
  if (child.setup_task() != step.doing) child.wait_for(setup_for(step.command), step.doing);
  SetupProcess& setup = *child.setup();
  if (setup.pid() == 0) throw Error(concat(step.doing, " failed: ", setup.ending()));
  if (!is_built || !setup.is_ready()) return false;
  if (const std::string said = setup.take_output(); !said.empty())
    console_->say(concat("while ", step.doing, " for ", child.order().mesh, ":\n", said));
  return true;
}

bool WorkerTable::start_if_free(Child& child, Time now) {
  const auto has_left = [this](rpc::WorkerId id) { return is_gone(id); };
  try {
    const rpc::Precondition& due = child.order().precondition;
    if (!is_prepared(child) || !clock_offset_ || due.is_held || !std::ranges::all_of(due.gone, has_left))
      return false;
    ++changes_;
    outputs_.push_back(child.start(*console_, *clock_offset_, now));
    return true;
  } catch (const Error& error) {
    retire_unstarted(child, error.what(), now);
    return false;
  }
}

void WorkerTable::set_clock_offset(std::optional<Duration> offset) {
  if (std::exchange(clock_offset_, offset) == offset || !offset) return;
  for (const auto& [worker, process] : processes()) process->set_clock_offset(*offset);
}

TrackedProcesses WorkerTable::processes() const {
  TrackedProcesses processes;
  for (const auto& [worker, child] : present_) {
    if (child.process() != nullptr) processes.emplace(worker, child.process());
  }
  return processes;
}

void WorkerTable::proceed(rpc::WorkerId worker) {
  if (const auto found = present_.find(worker); found != present_.end()) found->second.proceed();
}

void WorkerTable::end(const rpc::EndWorker& order, Time now) {
  const auto found = present_.find(order.worker);
  if (found == present_.end()) return;
  Child& child = found->second;
  if (order.fault && child.process() != nullptr) {
    child.schedule_kill("was ended", order.reason, now);
    return;
  }
  child.ask_to_stop(order.reason, now);
  if (child.process() == nullptr) retire_unstarted(child, "it was stopped.", now);
}

void WorkerTable::end_all(const std::string& reason, Time now) {
  for (auto entry = present_.begin(); entry != present_.end();)
    end({.worker = (entry++)->first, .reason = reason}, now);
  for (auto& [worker, child] : present_) child.schedule_kill("", "", now);
}

void WorkerTable::retire_unstarted(Child& child, const std::string& trouble, Time now) {
  on_exit_(child.order().worker, child.never_start(trouble, now));
  retire(child);
}

void WorkerTable::retire(const Child& child) {
  const rpc::WorkerId worker = child.order().worker;
  ended_.push_back(std::move(present_.extract(worker).mapped()));
  ++changes_;
  if (ended_.back().ending()->fault) deaths_.push_back(worker);
  while (ended_.size() > std::min(std::max(kept_ended_, most_present_ + 1), limits::kEndedWorkers)) {
    // The first death is likely the cause of the rest, so it stays.
    const auto oldest = ended_.begin() + (ended_.front().ending()->fault ? 1 : 0);
    oldest->remove_files();
    ended_.erase(oldest);
  }
}

void WorkerTable::reap_other(pid_t pid) {
  for (const auto& [command, known] : setups_) {
    if (const auto setup = known.lock(); setup && setup->pid() == pid) {
      setup->reap();
      return;
    }
  }
  ::waitpid(pid, nullptr, 0);
}

void WorkerTable::reap(Time now) {
  bool has_news = false;
  for (;; has_news = true) {
    siginfo_t ended{};
    if (::waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) < 0 || ended.si_pid == 0) break;
    const auto found =
        std::ranges::find(present_, ended.si_pid, [](const auto& entry) { return entry.second.pid(); });
    if (found == present_.end()) {
      reap_other(ended.si_pid);
      continue;
    }
    Child& child = found->second;
    Leftovers& left =
        leftovers_[found->first] = {.root = ended.si_pid, .untold = child.reap(ended, *oom_, *console_, now)};
    if (child.ending()->fault) on_exit_(found->first, *std::exchange(left.untold, std::nullopt));
    retire(child);
  }
  if (has_news && !leftovers_.empty()) end_leftovers();
}

// The last of them to end is this process's child by then, so there is always another reap().
void WorkerTable::end_leftovers() {
  std::set<pid_t> roots;
  for (const auto& [worker, left] : leftovers_) roots.insert(left.root);
  std::set<pid_t> survived;
  for (const auto& [pid, root] : sys::descendants_of(roots)) {
    if (::kill(pid, SIGKILL) == 0) survived.insert(root);
  }
  std::erase_if(leftovers_, [&](const auto& entry) {
    const auto& [worker, left] = entry;
    if (survived.contains(left.root) || ::kill(-left.root, 0) == 0) return false;
    if (left.untold) on_exit_(worker, *left.untold);
    return true;
  });
}

Time WorkerTable::act(Time now, bool preempted) {
  Time next = kNever;
  for (auto entry = present_.begin(); entry != present_.end();) {
    Child& child = (entry++)->second;
    if (child.process() != nullptr) {
      next = std::min(next, child.act(now, preempted, *console_));
    } else if (next > now && start_if_free(child, now)) {
      next = now;  // one at a time, since a fork is waited for
    }
  }
  return next;
}

void WorkerTable::watch(sys::Poller& poller) const {
  for (const auto& [command, known] : setups_) {
    if (const auto setup = known.lock()) setup->watch(poller);
  }
  for (const auto& output : outputs_) {
    for (const std::size_t stream : {0U, 1U}) poller.watch(output->fd(stream));
  }
}

void WorkerTable::read_pipes(const sys::Poller& poller, Time now) {
  for (const auto& output : outputs_) {
    for (const std::size_t stream : {0U, 1U}) {
      if (poller.was_ready(output->fd(stream))) output->read(stream, now);
    }
  }
  std::erase_if(outputs_, [](const auto& output) { return output->is_closed(); });
}

}  // namespace shoal::agent
