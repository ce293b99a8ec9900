#include "shoal/agent/crew.h"

#include <algorithm>
#include <csignal>

#include "shoal/base/error.h"

namespace shoal::agent {

void Crew::add(rpc::StartWorker order, std::vector<sys::Fd> fds, Time now) {
  const rpc::WorkerId worker = order.worker;
  ++changes_;
  Child child(std::move(order), std::move(fds), *options_, now);
  start_if_free(present_.emplace(worker, std::move(child)).first->second, now);
}

bool Crew::is_gone(rpc::WorkerId worker) const {
  return !present_.contains(worker) && !dying_groups_.contains(worker);
}

void Crew::start_if_free(Child& child, Time now) {
  if (!std::ranges::all_of(child.order().precondition.gone, [this](rpc::WorkerId id) { return is_gone(id); }))
    return;
  ++changes_;
  try {
    outputs_.push_back(child.start(*console_, now));
  } catch (const Error& error) {
    retire(child, child.never_start(error.what(), now));
  }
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
  if (child.process() == nullptr) retire(child, child.never_start("it was stopped.", now));
}

void Crew::end_all(const std::string& reason, Time now) {
  for (auto entry = present_.begin(); entry != present_.end();)
    end({.worker = (entry++)->first, .reason = reason}, now);
  for (auto& [worker, child] : present_) child.doom("", "", now);
}

void Crew::retire(const Child& child, rpc::Exit exit) {
  const rpc::WorkerId worker = child.order().worker;
  ended_.push_back(std::move(present_.extract(worker).mapped()));
  ++changes_;
  if (ended_.size() > limits::kEndedWorkers) {
    // The first death is likely the cause of the rest, so it stays.
    const auto oldest = ended_.begin() + (ended_.front().ending()->fault ? 1 : 0);
    oldest->remove_files();
    ended_.erase(oldest);
  }
  on_exit_(worker, std::move(exit));
}

void Crew::reap(Time now) {
  while (true) {
    siginfo_t ended{};
    if (::waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) < 0 || ended.si_pid == 0) break;
    const auto found =
        std::ranges::find(present_, ended.si_pid, [](const auto& entry) { return entry.second.pid(); });
    if (found == present_.end()) {
      ::waitpid(ended.si_pid, nullptr, 0);
    } else {
      dying_groups_.emplace(found->first, ended.si_pid);
      retire(found->second, found->second.bury(ended, *oom_, *console_, now));
    }
  }
  std::erase_if(dying_groups_, [](const auto& entry) { return ::kill(-entry.second, 0) != 0; });
}

Time Crew::act(Time now, bool preempted) {
  Time next = kNever;
  for (auto entry = present_.begin(); entry != present_.end();) {
    Child& child = (entry++)->second;
    if (child.process() == nullptr) {
      start_if_free(child, now);
    } else {
      next = std::min(next, child.act(now, preempted, *console_));
    }
  }
  return next;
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
