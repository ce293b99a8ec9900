#include "shoal/agent/host_supervisor.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"
#include "shoal/sys/report.h"

namespace shoal::agent {
namespace {

sys::Fd catch_signals() {
  // If the driver ignores SIGCHLD, so would this process, and children would vanish with no status.
  struct sigaction standard{};
  standard.sa_handler = SIG_DFL;
  ::sigaction(SIGCHLD, &standard, nullptr);
  sigset_t caught;
  ::sigemptyset(&caught);
  // Schedulers send the last two to every process of a job, as a warning.
  for (const int signal : {SIGCHLD, SIGTERM, SIGINT, SIGHUP, SIGPIPE, SIGUSR1, SIGUSR2})
    ::sigaddset(&caught, signal);
  ::pthread_sigmask(SIG_BLOCK, &caught, nullptr);
  return sys::Fd(sys::check(::signalfd(-1, &caught, SFD_CLOEXEC | SFD_NONBLOCK), "watch for signals"));
}

rpc::Greet greet_in(const sys::Packet& greeting) {
  const auto message = rpc::from_packet<rpc::ToAgent>(greeting);
  const auto* greet = std::get_if<rpc::Greet>(&message);
  if (greet == nullptr || greet->version != wire::kVersion)
    throw Error("the agent and the driver are different versions of Shoal");
  return *greet;
}

}  // namespace

HostSupervisor::HostSupervisor(sys::PacketSocket socket, pid_t driver, sys::Packet& greeting)
    : socket_(std::move(socket)),
      signals_(catch_signals()),
      number_(greet_in(greeting).host),
      options_(greet_in(greeting).options),
      driver_(driver, greeting.fds, options_.folder + "/driver.events", options_.package),
      driver_watch_(sys::watch_process(driver)),
      attention_(rpc::take(greeting.fds, rpc::WorkerFd::kAgentEvent)),
      console_(sys::buffer_stdio, options_.fold_output),
      oom_(driver),
      workers_(options_, console_, oom_, [this](rpc::WorkerId worker, rpc::Exit exit) {
        // Workers that end with the run were neither stopped by the driver nor at fault.
        if (ending_)
          exit = {.crashed = true, .description = concat("was ended with the run, which ", *ending_, ".")};
        tell_driver(rpc::WorkerExited{.worker = worker, .exit = std::move(exit)});
      }) {
  sys::check(::prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes");
  sys::raise_descriptor_limit();
  sys::keep_stdio_writer();
}

HostSupervisor::~HostSupervisor() { sys::flush_stdio(Clock::now() + limits::kLastOutput); }

void HostSupervisor::kill_descendants() {
  for (const auto& [worker, child] : workers_.present()) {
    if (child.pid() != 0) ::kill(-child.pid(), SIGKILL);
  }
  // Each death may hand this process more orphans.
  while (::waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> left = sys::children_of(::getpid());
    for (const pid_t pid : left) ::kill(pid, SIGKILL);
    for (const pid_t pid : left) ::waitpid(pid, nullptr, 0);
  }
}

void HostSupervisor::read(const Obey& obey, Time now) {
  attention_.clear();
  read_signals(now);
  workers_.reap(now);
  read_driver(obey, now);
}

Time HostSupervisor::act(Time now) {
  if (now >= next_housekeeping_) {
    oom_.look(now);
    next_housekeeping_ = now + limits::kHousekeeping;
  }
  return std::min(
      {enforce_grace(now), workers_.act(now, is_preempted()), answer_probes(now), next_housekeeping_});
}

void HostSupervisor::watch(sys::Poller& poller) const {
  poller.watch(signals_.get());
  poller.watch(attention_.fd().get());
  workers_.watch(poller);
  if (ending_) return;
  socket_.watch(poller);
  poller.watch(driver_watch_.get());
}

void HostSupervisor::read_signals(Time now) {
  signalfd_siginfo caught{};
  while (::read(signals_.get(), &caught, sizeof caught) > 0) {
    const auto signal = static_cast<int>(caught.ssi_signo);
    if (signal == SIGTERM && preempted_until_ == kNever) {
      preempted_until_ = now + Duration(options_.grace_ns);
      tell_driver(rpc::Leaving{});
    }
    if (signal == SIGINT || signal == SIGHUP)
      end_run(concat("ended when its agent got ", sys::signal_name(signal)), now);
  }
}

void HostSupervisor::read_driver(const Obey& obey, Time now) {
  if (ending_) return;
  socket_.flush();
  while (auto packet = socket_.receive()) obey(rpc::from_packet<rpc::ToAgent>(*packet), packet->fds);
  // A fork of the driver can keep the socket open, so its end is no proof. Where the kernel has no pidfds,
  // the change of parent shows at the next housekeeping.
  if (ending_ || (!socket_.closed() && ::getppid() == driver_.pid())) return;
  const bool for_memory = oom_.claim(now) != OomWatch::Verdict::kNo;
  end_run(for_memory ? "lost its driver, which probably ran out of memory"
                     : "lost its driver, which was killed or crashed",
          now);
}

void HostSupervisor::stop_driver(bool at_once, Time now) {
  if (ending_) return;
  was_told_to_stop_ = true;
  kill_driver_at_ = std::min(kill_driver_at_, now + Duration(at_once ? 0 : options_.grace_ns));
  if (at_once) return;
  // A driver that was suspended must wake to stop its cluster.
  for (const int signal : {SIGTERM, SIGCONT}) ::kill(driver_.pid(), signal);
}

void HostSupervisor::end_run(const std::string& ending, Time now) {
  if (ending_) return;
  ending_ = was_told_to_stop_ ? "was stopped by `shoal stop`" : ending;
  ended_at_ = now;
  workers_.end_all("ended with the run", now);
}

Time HostSupervisor::enforce_grace(Time now) {
  if (ending_) return kNever;
  if (now >= kill_driver_at_) {
    ::kill(driver_.pid(), SIGKILL);
    kill_driver_at_ = kNever;
  }
  if (now >= preempted_until_)
    end_run(concat("ended ", time_span(Duration(options_.grace_ns)), " after SIGTERM"), now);
  return std::min(kill_driver_at_, preempted_until_);
}

void HostSupervisor::probe(const rpc::Probe& order, Time now) {
  PendingProbe probe{.call = order.about, .dying = order.workers, .asked_at = now};
  std::erase_if(probe.dying, [this](rpc::WorkerId worker) {
    const Child* child = find_in(workers_.present(), worker);
    return !child || !child->process() || !sys::status_of(child->process()->pid()).exiting;
  });
  probes_.push_back(std::move(probe));
}

Time HostSupervisor::answer_probes(Time now) {
  for (; !probes_.empty(); probes_.pop_front()) {
    const PendingProbe& probe = probes_.front();
    const bool one_is_dying = std::ranges::any_of(
        probe.dying, [this](rpc::WorkerId worker) { return workers_.present().contains(worker); });
    const Time due = probe.asked_at + (one_is_dying ? limits::kDyingPeer : limits::kAlikeErrors);
    if (now < due) return due;
    tell_driver(rpc::Probed{probe.call});
  }
  return kNever;
}

}  // namespace shoal::agent
