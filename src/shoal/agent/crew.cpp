#include "shoal/agent/crew.h"

#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <set>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::agent {

void Crew::add(rpc::StartWorker order, std::vector<sys::Fd> fds, Time now) {
  const rpc::WorkerId worker = order.worker;
  ++changes_;
  Child child(std::move(order), std::move(fds), *options_, now);
  start_if_free(present_.emplace(worker, std::move(child)).first->second, now);
}

bool Crew::is_gone(rpc::WorkerId worker) const {
  return !present_.contains(worker) && !leftovers_.contains(worker);
}

std::shared_ptr<Assistant> Crew::assistant_for(const sys::Command& command) {
  std::erase_if(assistants_, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Assistant>& known = assistants_[command];
  std::shared_ptr<Assistant> assistant = known.lock();
  if (!assistant || assistant->pid() == 0) known = assistant = std::make_shared<Assistant>(command);
  return assistant;
}

bool Crew::is_prepared(Child& child) {
  const rpc::Launch& launch = child.order().launch;
  if (child.assistant() != nullptr && child.assistants_task() == launch.builder.doing &&
      child.assistant()->pid() != 0)
    return false;
  const bool is_built =
      launch.builder.command.arguments.empty() || ::access(launch.interpreter.c_str(), F_OK) == 0;
  const rpc::Preparation& step = is_built ? launch.fork_server : launch.builder;
  if (step.command.arguments.empty()) {
    child.wait_for(nullptr, "");
    return true;
  }
  if (child.assistants_task() != step.doing) child.wait_for(assistant_for(step.command), step.doing);
  Assistant& assistant = *child.assistant();
  if (assistant.pid() == 0) throw Error(concat(step.doing, " failed: ", assistant.ending()));
  if (!is_built || !assistant.is_ready()) return false;
  if (const std::string said = assistant.take_output(); !said.empty())
    console_->say(concat("while ", step.doing, " for ", child.order().mesh, ":\n", said));
  return true;
}

bool Crew::start_if_free(Child& child, Time now) {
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

void Crew::set_clock_offset(std::optional<Duration> offset) {
  if (std::exchange(clock_offset_, offset) == offset || !offset) return;
  for (const auto& [worker, child] : present_) {
    if (child.process() != nullptr) child.process()->set_clock_offset(*offset);
  }
}

void Crew::proceed(rpc::WorkerId worker) {
  if (const auto found = present_.find(worker); found != present_.end()) found->second.proceed();
}

void Crew::end(const rpc::EndWorker& order, Time now) {
  const auto found = present_.find(order.worker);
  if (found == present_.end()) return;
  Child& child = found->second;
  if (order.fault && child.process() != nullptr) {
    child.doom("was ended", order.reason, now);
    return;
  }
  child.ask_to_stop(order.reason, now);
  if (child.process() == nullptr) retire_unstarted(child, "it was stopped.", now);
}

void Crew::end_all(const std::string& reason, Time now) {
  for (auto entry = present_.begin(); entry != present_.end();)
    end({.worker = (entry++)->first, .reason = reason}, now);
  for (auto& [worker, child] : present_) child.doom("", "", now);
}

void Crew::retire_unstarted(Child& child, const std::string& trouble, Time now) {
  on_exit_(child.order().worker, child.never_start(trouble, now));
  retire(child);
}

void Crew::retire(const Child& child) {
  const rpc::WorkerId worker = child.order().worker;
  ended_.push_back(std::move(present_.extract(worker).mapped()));
  ++changes_;
  if (ended_.size() > limits::kEndedWorkers) {
    // The first death is likely the cause of the rest, so it stays.
    const auto oldest = ended_.begin() + (ended_.front().ending()->fault ? 1 : 0);
    oldest->remove_files();
    ended_.erase(oldest);
  }
}

void Crew::reap_other(pid_t pid) {
  for (const auto& [command, known] : assistants_) {
    if (const auto assistant = known.lock(); assistant && assistant->pid() == pid) {
      assistant->bury();
      return;
    }
  }
  ::waitpid(pid, nullptr, 0);
}

void Crew::reap(Time now) {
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
    Leftovers& left = leftovers_[found->first] = {.founder = ended.si_pid,
                                                  .untold = child.bury(ended, *oom_, *console_, now)};
    if (child.ending()->fault) on_exit_(found->first, *std::exchange(left.untold, std::nullopt));
    retire(child);
  }
  if (has_news && !leftovers_.empty()) end_leftovers();
}

// The last of them to end is this process's child by then, so there is always another turn.
void Crew::end_leftovers() {
  std::set<pid_t> founders;
  for (const auto& [worker, left] : leftovers_) founders.insert(left.founder);
  std::set<pid_t> survived;
  for (const auto& [pid, founder] : sys::descendants_of(founders)) {
    if (::kill(pid, SIGKILL) == 0) survived.insert(founder);
  }
  std::erase_if(leftovers_, [&](const auto& entry) {
    const auto& [worker, left] = entry;
    if (survived.contains(left.founder) || ::kill(-left.founder, 0) == 0) return false;
    if (left.untold) on_exit_(worker, *left.untold);
    return true;
  });
}

Time Crew::act(Time now, bool preempted) {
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

void Crew::list_assistants(std::vector<pollfd>& watched) const {
  for (const auto& [command, known] : assistants_) {
    if (const auto assistant = known.lock()) watched.push_back(assistant->watched());
  }
}

void Crew::list_pipes(std::vector<pollfd>& watched) const {
  for (const auto& output : outputs_) {
    for (const std::size_t stream : {0U, 1U})
      watched.push_back({.fd = output->fd(stream), .events = POLLIN, .revents = 0});
  }
}

void Crew::read_pipes(std::span<const pollfd> watched, Time now) {
  for (std::size_t index = 0; index < watched.size(); ++index) {
    if (watched[index].revents != 0) outputs_[index / 2]->read(index % 2, now);
  }
  std::erase_if(outputs_, [](const auto& output) { return output->is_closed(); });
}

}  // namespace shoal::agent
