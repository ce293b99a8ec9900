#include "shoal/agent/agent.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "shoal/base/text.h"
#include "shoal/sys/poll.h"

namespace shoal::agent {
namespace {

sys::Fd catch_signals() {
  // If the driver ignores SIGCHLD, so would this process, and children would vanish with no status.
  struct sigaction standard{};
  standard.sa_handler = SIG_DFL;
  ::sigaction(SIGCHLD, &standard, nullptr);
  sigset_t caught;
  ::sigemptyset(&caught);
  for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGPIPE}) ::sigaddset(&caught, signal);
  ::pthread_sigmask(SIG_BLOCK, &caught, nullptr);
  return sys::Fd(sys::check(::signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK), "watch for signals"));
}

}  // namespace

Agent::Agent(sys::Fd socket, pid_t driver)
    : socket_(std::move(socket)),
      driver_(driver),
      driver_watch_(sys::watch_process(driver)),
      signals_(catch_signals()) {
  sys::check(::prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes");
}

Agent::~Agent() {
  for (const auto& [worker, child] : children_) ::kill(-child.pid, SIGKILL);
  // Each death may hand this process more orphans.
  while (::waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> left = sys::children_of(::getpid());
    for (const pid_t pid : left) ::kill(pid, SIGKILL);
    for (const pid_t pid : left) ::waitpid(pid, nullptr, 0);
  }
  drain_records();
}

void Agent::run() {
  // A fork of the driver can keep the socket open, so its end is no proof. Where the kernel has no pidfds,
  // the change of parent shows at the next drain.
  while (::getppid() == driver_ && read_signals()) {
    reap();
    socket_.flush();
    while (auto packet = socket_.receive()) {
      std::visit([&](const auto& message) { on(message, packet->fds); },
                 rpc::from_packet<rpc::ToAgent>(*packet));
    }
    if (socket_.closed()) return;
    const Time next = act_on_time(Clock::now());
    std::array watched{pollfd{.fd = socket_.fd(), .events = socket_.events(), .revents = 0},
                       pollfd{.fd = signals_.get(), .events = POLLIN, .revents = 0},
                       pollfd{.fd = driver_watch_.get(), .events = POLLIN, .revents = 0}};
    sys::poll_until(watched, next);
  }
}

bool Agent::read_signals() {
  signalfd_siginfo caught{};
  while (::read(signals_.get(), &caught, sizeof caught) > 0) {
    if (caught.ssi_signo != SIGCHLD && caught.ssi_signo != SIGPIPE) return false;
  }
  return true;
}

void Agent::tell_driver(const rpc::FromAgent& message) { socket_.send(rpc::to_packet(message)); }

void Agent::on(const rpc::Greet& message, std::vector<sys::Fd>& fds) {
  if (message.version != wire::kVersion)
    throw Error("the agent and the driver are different versions of Shoal");
  folder_ = message.folder;
  driver_record_.emplace(fds.at(0), folder_ + "/driver.events");
}

void Agent::on(const rpc::StartWorker& message, std::vector<sys::Fd>& fds) {
  try {
    recorder::Drain record(fds.at(static_cast<std::size_t>(rpc::WorkerFd::kRecorder)),
                           concat(folder_, "/worker-", message.worker, ".events"));
    std::vector<int> inherited(fds.size());
    std::ranges::transform(fds, inherited.begin(), &sys::Fd::get);
    const pid_t pid = sys::start_process(message.command, inherited);
    children_.emplace(message.worker, Child{.pid = pid, .record = std::move(record)});
    tell_driver(rpc::WorkerStarted{.worker = message.worker, .pid = pid});
  } catch (const Error& error) {
    tell_driver(rpc::WorkerExited{.worker = message.worker,
                                  .exit = {.trouble = concat("did not start (", error.what(), ")")}});
  }
}

void Agent::on(const rpc::EndWorker& message, std::vector<sys::Fd>& /*fds*/) {
  if (const auto child = children_.find(message.worker); child != children_.end()) {
    Time& kill_at = child->second.kill_at;
    kill_at = std::min(kill_at, Clock::now() + (message.at_once ? Duration::zero() : limits::kStopGrace));
  }
}

void Agent::on(const rpc::Probe& message, std::vector<sys::Fd>& /*fds*/) {
  PendingProbe probe{
      .call = message.subject, .dying = message.workers, .give_up_at = Clock::now() + limits::kDyingPeer};
  std::erase_if(probe.dying, [this](rpc::WorkerId worker) {
    const auto child = children_.find(worker);
    return child == children_.end() || !sys::is_exiting(child->second.pid);
  });
  probes_.push_back(std::move(probe));
}

void Agent::reap() {
  while (true) {
    // Left a zombie for now, so that its number still names its process group and no other.
    siginfo_t ended{};
    if (::waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) < 0 || ended.si_pid == 0) return;
    const auto child =
        std::ranges::find(children_, ended.si_pid, [](const auto& entry) { return entry.second.pid; });
    if (child != children_.end()) ::kill(-ended.si_pid, SIGKILL);
    ::waitpid(ended.si_pid, nullptr, 0);
    if (child == children_.end()) continue;

    const bool exited = ended.si_code == CLD_EXITED;
    tell_driver(rpc::WorkerExited{
        .worker = child->first,
        .exit = {.signal = exited ? 0 : ended.si_status, .code = exited ? ended.si_status : 0}});
    child->second.record.run();
    children_.erase(child);
  }
}

Time Agent::act_on_time(Time now) {
  if (now >= next_drain_) {
    drain_records();
    next_drain_ = now + limits::kHousekeeping;
  }
  Time next = next_drain_;
  for (auto& [worker, child] : children_) {
    if (now >= child.kill_at) {
      ::kill(child.pid, SIGKILL);
      child.kill_at = kNever;
    }
    next = std::min(next, child.kill_at);
  }
  for (; !probes_.empty(); probes_.pop_front()) {
    const PendingProbe& probe = probes_.front();
    const auto is_there = [this](rpc::WorkerId worker) { return children_.contains(worker); };
    if (now < probe.give_up_at && std::ranges::any_of(probe.dying, is_there))
      return std::min(next, probe.give_up_at);
    tell_driver(rpc::Probed{probe.call});
  }
  return next;
}

void Agent::drain_records() {
  if (driver_record_) driver_record_->run();
  for (auto& [worker, child] : children_) child.record.run();
}

}  // namespace shoal::agent
