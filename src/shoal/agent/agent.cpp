#include "shoal/agent/agent.h"

#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <filesystem>

#include "shoal/base/text.h"
#include "shoal/sys/resources.h"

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

rpc::AgentOptions options_in(const sys::Packet& greeting) {
  const auto message = rpc::from_packet<rpc::ToAgent>(greeting);
  const auto* greet = std::get_if<rpc::Greet>(&message);
  if (greet == nullptr || greet->version != wire::kVersion)
    throw Error("the agent and the driver are different versions of Shoal");
  return greet->options;
}

}  // namespace

Agent::Agent(sys::PacketSocket socket, pid_t driver, sys::Packet greeting)
    : socket_(std::move(socket)),
      signals_(catch_signals()),
      options_(options_in(greeting)),
      driver_(driver, greeting.fds, options_.folder + "/driver.events", options_.package),
      driver_watch_(sys::watch_process(driver)),
      attention_(rpc::take(greeting.fds, rpc::WorkerFd::kAgentEvent)),
      console_([this](int fd, std::string_view text) { return stdio_.write(fd, text); },
               options_.fold_output),
      remotes_(options_.folder, console_),
      oom_(driver),
      workers_(options_, console_, oom_, [this](rpc::WorkerId worker, rpc::Exit exit) {
        // Workers that end with the run were neither stopped by the driver nor at fault.
        if (ending_)
          exit = {.crashed = true, .description = concat("was ended with the run, which ", *ending_, ".")};
        tell_driver(rpc::WorkerExited{.worker = worker, .exit = std::move(exit)});
      }) {
  sys::check(::prctl(PR_SET_CHILD_SUBREAPER, 1), "adopt orphaned processes");
  sys::raise_descriptor_limit();
  if (constexpr std::size_t kHeadFd = 3; greeting.fds.size() > kHeadFd) {
    head_.emplace(std::move(greeting.fds[kHeadFd]), console_);
    workers_.set_clock_offset(std::nullopt);
    return;
  }
  try {
    control_.open(options_.folder);
  } catch (const Error& error) {
    console_.say(
        concat(error.what(), ". Status and doctor will not work; set SHOAL_RUNS_DIR to a local disk."));
  }
}

Agent::~Agent() {
  for (const auto& [worker, child] : workers_.present()) {
    if (child.pid() != 0) ::kill(-child.pid(), SIGKILL);
  }
  // Each death may hand this process more orphans.
  while (::waitpid(-1, nullptr, WNOHANG) >= 0) {
    const std::vector<pid_t> left = sys::children_of(::getpid());
    for (const pid_t pid : left) ::kill(pid, SIGKILL);
    for (const pid_t pid : left) ::waitpid(pid, nullptr, 0);
  }
  console_.act(kNever);
}

void Agent::run() {
  while (true) {
    const Time now = Clock::now();
    attention_.clear();
    read_signals(now);
    workers_.reap(now);
    read_driver(now);
    serve_clients(now);
    serve_head(now);
    const Time next =
        std::min({remotes_.read(now), enforce_grace(now), workers_.act(now, preempted_until_ != kNever),
                  answer_probes(now), answer_status(now), answer_glance(now), examine(now),
                  do_housekeeping(now), console_.act(now)});
    if (ending_ && workers_.is_over() && (remotes_.are_gone() || now >= remotes_due_)) break;
    sleep_until(now < remotes_due_ ? std::min(next, remotes_due_) : next);
  }
  driver_.drain_record();
  save_state(Clock::now());
  // It holds the run's secret, and its host daemon may have been killed.
  if (std::error_code ignored; head_) std::filesystem::remove_all(options_.folder, ignored);
}

void Agent::sleep_until(Time next) {
  sys::Poller poller;
  poller.watch(signals_.get());
  poller.watch(attention_.fd().get());
  if (!ending_) {
    socket_.watch(poller);
    poller.watch(driver_watch_.get());
  }
  control_.watch(poller);
  remotes_.watch(poller);
  if (head_) head_->watch(poller);
  workers_.watch(poller);
  poller.wait(next);
  workers_.read_pipes(poller, Clock::now());
}

void Agent::read_signals(Time now) {
  signalfd_siginfo caught{};
  while (::read(signals_.get(), &caught, sizeof caught) > 0) {
    const auto signal = static_cast<int>(caught.ssi_signo);
    if (signal == SIGTERM) preempted_until_ = std::min(preempted_until_, now + Duration(options_.grace_ns));
    if (signal == SIGINT || signal == SIGHUP)
      end_run(concat("ended when its agent got ", sys::signal_name(signal)), now);
  }
}

void Agent::read_driver(Time now) {
  if (ending_) return;
  socket_.flush();
  while (auto packet = socket_.receive()) {
    std::visit([&](auto&& message) { on(std::forward<decltype(message)>(message), packet->fds); },
               rpc::from_packet<rpc::ToAgent>(*packet));
  }
  // A fork of the driver can keep the socket open, so its end is no proof. Where the kernel has no pidfds,
  // the change of parent shows at the next housekeeping.
  if (ending_ || (!socket_.closed() && ::getppid() == driver_.pid())) return;
  const bool for_memory = oom_.claim(now) != OomWatch::Verdict::kNo;
  end_run(for_memory ? "lost its driver, which probably ran out of memory"
                     : "lost its driver, which was killed or crashed",
          now);
}

void Agent::end_run(const std::string& ending, Time now) {
  if (ending_) return;
  ending_ = was_told_to_stop_ ? "was stopped by `shoal stop`" : ending;
  remotes_due_ = now + limits::kLastOutput;
  workers_.end_all("ended with the run", now);
}

Time Agent::enforce_grace(Time now) {
  if (ending_) return kNever;
  if (now >= kill_driver_at_) {
    ::kill(driver_.pid(), SIGKILL);
    kill_driver_at_ = kNever;
  }
  if (now >= preempted_until_)
    end_run(concat("ended ", time_span(Duration(options_.grace_ns)), " after SIGTERM"), now);
  return std::min(kill_driver_at_, preempted_until_);
}

void Agent::tell_driver(const rpc::FromAgent& message) { socket_.send(rpc::to_packet(message)); }

void Agent::on(const rpc::Greet& /*message*/, std::vector<sys::Fd>& /*fds*/) {  // NOLINT: visited as a member
  throw Error("the driver greeted twice");
}

void Agent::on(rpc::StartWorker message, std::vector<sys::Fd>& fds) {
  workers_.add(std::move(message), std::move(fds), Clock::now());
}

void Agent::on(const rpc::EndWorker& message, std::vector<sys::Fd>& /*fds*/) {
  workers_.end(message, Clock::now());
}

void Agent::on(const rpc::Goodbye& /*message*/, std::vector<sys::Fd>& /*fds*/) {
  end_run("was ended by its driver", Clock::now());
}

void Agent::on(const rpc::Proceed& message, std::vector<sys::Fd>& /*fds*/) {
  workers_.proceed(message.worker);
}

void Agent::on(rpc::AddHost message, std::vector<sys::Fd>& fds) {
  remotes_.add(std::move(message.name), std::move(fds.at(0)), Clock::now());
}

void Agent::on(rpc::Placed message, std::vector<sys::Fd>& /*fds*/) { remotes_.expect(std::move(message)); }

void Agent::on(rpc::LoseHost message, std::vector<sys::Fd>& /*fds*/) {
  remotes_.lose(message.host, std::move(message.description), Clock::now());
}

void Agent::on(rpc::Survey message, std::vector<sys::Fd>& /*fds*/) {
  if (glance_due_ != kNever) glanced_calls_ = message.calls;
  if (examination_) examination_->set_calls(std::move(message.calls));
}

void Agent::on(const rpc::Probe& message, std::vector<sys::Fd>& /*fds*/) {
  PendingProbe probe{.call = message.about, .dying = message.workers, .asked_at = Clock::now()};
  std::erase_if(probe.dying, [this](rpc::WorkerId worker) {
    const auto child = workers_.present().find(worker);
    return child == workers_.present().end() || child->second.process() == nullptr ||
           !sys::status_of(child->second.process()->pid()).value_or(sys::ProcessStatus{}).exiting;
  });
  probes_.push_back(std::move(probe));
}

Time Agent::answer_probes(Time now) {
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

void Agent::serve_clients(Time now) {
  for (const std::string& question : control_.take_questions()) {
    if (question == "examine") {
      begin_examination(now);
      continue;
    }
    if (question == "status") {
      remotes_.ask(false);
      status_due_ = std::min(status_due_, now + limits::kHostReport);
      continue;
    }
    // The status and the unfinished calls. Unlike an examination, it touches no worker.
    if (question == "glance") {
      remotes_.ask(false);
      if (glance_due_ == kNever) ask_for_survey();
      glance_due_ = std::min(glance_due_, now + limits::kHostReport);
      continue;
    }
    if ((question == "stop" || question == "kill") && !ending_) {
      was_told_to_stop_ = true;
      kill_driver_at_ = std::min(kill_driver_at_, now + Duration(question == "stop" ? options_.grace_ns : 0));
      // A driver that was suspended must wake to stop its cluster.
      for (const int signal : {SIGTERM, SIGCONT}) {
        if (question == "stop") ::kill(driver_.pid(), signal);
      }
    }
    control_.answer(question, state(nullptr, Clock::now()));
  }
}

Time Agent::answer_status(Time now) {
  if (status_due_ == kNever || (now < status_due_ && !remotes_.have_answered(false))) return status_due_;
  control_.answer("status", state(nullptr, Clock::now()));
  return status_due_ = kNever;
}

Time Agent::answer_glance(Time now) {
  if (glance_due_ == kNever) return kNever;
  const bool may_get_calls = !glanced_calls_ && !ending_ &&
                             !sys::status_of(driver_.pid()).value_or(sys::ProcessStatus{}).is_stopped();
  if (now < glance_due_ && (may_get_calls || !remotes_.have_answered(false))) return glance_due_;
  drain_records();
  control_.answer("glance", snapshot(driver_, workers_, remotes_, nullptr, std::exchange(glanced_calls_, {}),
                                     ending_, Clock::now()));
  return glance_due_ = kNever;
}

void Agent::serve_head(Time now) {
  if (!head_) return;
  while (const auto question = head_->next_question()) {
    if (question->examine) {
      examination_asked_ = question->number;
      begin_examination(now);
    } else {
      drain_records();
      report(*question, Clock::now());
    }
  }
  workers_.set_clock_offset(head_->clock_offset());
  if (head_->is_gone()) end_run("lost the agent of its driver's host", now);
}

void Agent::report(Ask question, Time now) {
  HostReport report{.answers = question.number,
                    .is_examination = question.examine,
                    .notes = progress_notes(),
                    .stages = stages_of(workers_, now)};
  for (const JsonObject& worker : json_of_workers(workers_, question.examine ? &*examination_ : nullptr, now))
    report.workers.push_back(worker.text());
  for (const Child& child : workers_.ended()) report.newest = std::max(report.newest, child.order().worker);
  for (const auto& [worker, child] : workers_.present()) report.newest = std::max(report.newest, worker);
  head_->report(std::move(report));
}

TrackedProcesses Agent::processes() const {
  TrackedProcesses processes;
  if (!ending_ && !head_) processes.emplace(rpc::kDriver, &driver_);
  for (const auto& [worker, child] : workers_.present()) {
    if (child.process() != nullptr) processes.emplace(worker, child.process());
  }
  return processes;
}

std::vector<ProgressNote> Agent::progress_notes() const {
  std::vector<ProgressNote> notes = progress_notes_of(processes());
  remotes_.add_progress_notes(notes);
  return notes;
}

std::string Agent::state(const Examination* examination, Time now) const {
  return snapshot(driver_, workers_, remotes_, examination, examination ? examination->calls() : std::nullopt,
                  ending_, now);
}

void Agent::ask_for_survey() {
  rpc::AskSurvey question;
  for (const ProgressNote& note : progress_notes())
    question.wanted.insert(question.wanted.end(), {note.call, note.waiting_for});
  tell_driver(question);
}

void Agent::begin_examination(Time now) {
  if (examination_) return;
  examination_.emplace(stack_sources(processes()), now);
  if (head_) {
    examination_->set_calls({});
    return;
  }
  ask_for_survey();
  remotes_.ask(true);
}

Time Agent::examine(Time now) {
  if (!examination_) return kNever;
  if (const Time next = examination_->advance(stack_sources(processes()), now); next != kNever) return next;
  if (const Time due = examination_->began() + limits::kHostReport;
      now < due && !remotes_.have_answered(true))
    return due;
  if (head_) {
    report({.number = examination_asked_, .examine = true}, now);
  } else {
    control_.answer("examine", state(&*examination_, now));
  }
  examination_.reset();
  return kNever;
}

Time Agent::do_housekeeping(Time now) {
  if (now < next_housekeeping_) return next_housekeeping_;
  oom_.look(now);
  if (!head_) {
    std::vector<StartStage> stages = stages_of(workers_, now);
    remotes_.add_stages(stages, now);
    starts_.act(stages, console_, now);
  }
  drain_records();
  driver_.sample_cpu(now);
  std::uint64_t progress = workers_.changes() + remotes_.changes() + driver_.progress() + (ending_ ? 2 : 1);
  for (const auto& [worker, child] : workers_.present()) {
    if (child.process() == nullptr) continue;
    child.process()->sample_cpu(now);
    progress += child.process()->progress();
  }
  note_usage(now);
  if (std::exchange(saved_progress_, progress) != progress ||
      (now - saved_at_ >= limits::kBusySave &&
       std::ranges::any_of(progress_notes_of(processes()), &ProgressNote::is_busy)))
    save_state(now);
  if (options_.stall_ns > 0 && !ending_ && !head_ &&
      stalls_.has_stalled(progress_notes(), Duration(options_.stall_ns), now)) {
    // Another process writes the report, since the driver may be what is stuck.
    try {
      sys::start_process(options_.stall_reporter, {});
    } catch (const Error& error) {
      console_.say(concat("this run has stalled, and no report can be made: ", error.what()));
    }
  }
  return next_housekeeping_ = now + limits::kHousekeeping;
}

void Agent::drain_records() {
  driver_.drain_record();
  for (const auto& [worker, child] : workers_.present()) {
    if (child.process() != nullptr) child.process()->drain_record();
  }
}

void Agent::note_usage(Time now) {
  const std::optional<Duration> offset = head_ ? head_->clock_offset() : Duration::zero();
  if (!offset || ending_) return;
  if (!usage_) usage_.emplace(options_.folder, head_ ? head_->host() : rpc::kDriversHost, now);
  usage_->note(head_ ? nullptr : &driver_, workers_, *offset, now);
}

void Agent::save_state(Time now) {
  saved_at_ = now;
  if (head_) {
    report({}, now);
  } else {
    sys::replace_file(options_.folder + "/state.json", state(nullptr, now));
  }
  // With a thousand workers that took megabytes, which would stay among the small things made since.
  sys::give_back_free_memory();
}

}  // namespace shoal::agent
