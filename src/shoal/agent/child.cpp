#include "shoal/agent/child.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"
#include "shoal/recorder/signals.h"
#include "shoal/sys/shortage.h"

namespace shoal::agent {
namespace {

using recorder::Phase;

constexpr int kSignalCodes = 128;

std::string who_is(pid_t sender) {
  if (sender < 0) return "It came from outside this container.";
  std::string name = sys::read_file(concat("/proc/", sender, "/comm")).value_or("");
  if (!name.empty()) name = concat(" (", name.substr(0, name.size() - 1), ")");
  return concat("Process ", sender, name, " sent it.");
}

}  // namespace

Child::Child(rpc::StartWorker order, std::vector<sys::Fd> fds, const rpc::AgentOptions& options, Time now)
    : order_(std::move(order)), fds_(std::move(fds)), options_(&options), since_(now) {}

std::string Child::label() const { return concat(order_.mesh, "[", order_.rank, "]"); }

std::string Child::file(const char* suffix) const {
  return concat(options_->folder, "/worker-", order_.worker, suffix);
}

bool Child::is_wrapped() const {
  const pid_t own = process_->board().pid.load();
  return own != 0 && own != pid_;
}

void Child::remove_files() const {
  for (const char* suffix : {".events", ".log"}) sys::RollingFile::remove(file(suffix));
}

void Child::wait_for(std::shared_ptr<SetupProcess> setup, const std::string& doing) {
  setup_ = std::move(setup);
  setup_task_ = doing;
}

std::string Child::preparation() const {
  const std::string output = setup_->output();
  return output.empty() ? setup_task_ : concat(setup_task_, ": ", output.substr(output.rfind('\n') + 1));
}

std::shared_ptr<Output> Child::start(Console& console, Duration clock_offset, Time now) {
  recorder::Recorder(fds_.at(static_cast<std::size_t>(rpc::WorkerFd::kRecorder)))
      .board()
      .clock_offset.store(clock_offset);
  output_ = std::make_shared<Output>(order_.mesh, order_.rank, file(".log"), console);
  const std::vector<int> inherited = transformed(fds_, &sys::Fd::get);
  const sys::Command command = std::exchange(order_.launch, {}).command;
  pid_ = setup_ ? setup_->fork(command, inherited, output_->far_ends())
                : sys::start_process(command, inherited, output_->far_ends());
  output_->close_far_ends();
  process_ = std::make_unique<TrackedProcess>(pid_, fds_, file(".events"), options_->package);
  fds_.clear();
  since_ = now;
  return output_;
}

void Child::ask_to_stop(std::string reason, Time now) {
  if (is_stopping()) return;
  stop_at_ = now + limits::kStopGrace;
  stop_reason_ = std::move(reason);
}

void Child::schedule_kill(std::string how, std::string hint, Time now) {
  if (kill_ && (kill_->killed || !kill_->overrun)) return;
  const bool is_busy = process_->board().activity.load().phase != Phase::kIdle;
  const Duration wait = is_busy && process_->ask_for_stacks() ? limits::kLastStackWait : Duration::zero();
  kill_ = {.how = std::move(how), .hint = std::move(hint), .kill_at = now + wait};
}

Time Child::act(Time now, bool preempted, Console& console) {
  Time next = kNever;
  if (!kill_) next = std::min(next, enforce_deadline(now));
  if (!kill_ && !preempted) next = std::min(next, enforce_sigterm(now));
  if (!kill_ && is_stopping()) next = std::min(next, enforce_stop(now, console));
  return kill_ ? enforce_kill(now) : next;
}

Time Child::enforce_stop(Time now, Console& console) {
  const recorder::Activity activity = process_->board().activity.load();
  const bool has_hook = process_->board().has_shutdown_hook.load();
  const Duration grace(options_->grace_ns);
  Time limit = stop_at_;
  if (activity.phase == Phase::kShuttingDown) limit = activity.since + grace;
  if (activity.phase == Phase::kExiting && has_hook) limit = activity.since + limits::kStopGrace;
  // A profiler writes its report now.
  if (activity.phase == Phase::kExiting && is_wrapped()) limit = std::max(limit, activity.since + grace);
  if (now < limit) return limit;

  if (activity.phase == Phase::kShuttingDown) {
    console.say(concat(label(), " was ended after ", time_span(grace),
                       " in __shoal_shutdown__(), or in a method that would not give way to it. "
                       "shoal.start(grace=...) allows more."));
  } else if (has_hook && activity.phase != Phase::kExiting && !std::exchange(interrupted_, true)) {
    sys::signal_if_handled(process_->pid(), recorder::interrupt_signal());
    return stop_at_ = now + limits::kInterruptGrace;
  }
  schedule_kill("", "", now);
  return now;
}

Time Child::enforce_deadline(Time now) {
  const recorder::Deadline deadline = process_->board().deadline.load();
  if (deadline.call.id == 0) return kNever;
  if (now < deadline.due) return deadline.due;
  schedule_kill(concat("was ended for overrunning its deadline of ", time_span(deadline.allowed)), "", now);
  kill_->overrun = deadline.call;
  return now;
}

Time Child::enforce_sigterm(Time now) {
  const pid_t sender = process_->board().sigterm_from.load();
  if (sender == 0) return kNever;
  if (sigterm_seen_ == kNever) {
    sigterm_seen_ = now;
    sigterm_sender_ = sender == process_->pid() ? "It sent that to itself." : who_is(sender);
  }
  if (const Time limit = sigterm_seen_ + limits::kPreemptionSpread; now < limit && sender != process_->pid())
    return limit;
  schedule_kill("was killed by SIGTERM", sigterm_sender_, now);
  kill_->signal = SIGTERM;
  return now;
}

Time Child::enforce_kill(Time now) {
  if (kill_->killed) return kNever;
  // The tasks come last, and matter if the main thread only runs their loop.
  const StackDump stacks = process_->stacks();
  if (now < kill_->kill_at && !stacks.runs_python && (!stacks.holds_gil || stacks.runs_a_loop()))
    return now + limits::kStackPoll;
  if (kill_->overrun && process_->board().deadline.load().call.id != kill_->overrun->id) {
    kill_.reset();
    return now;
  }
  if (sys::descends_from(process_->pid(), pid_)) ::kill(process_->pid(), SIGKILL);
  ::kill(pid_, SIGKILL);
  kill_->killed = true;
  return kNever;
}

rpc::Exit Child::reap(const siginfo_t& ended, OomWatch& oom, Console& console, Time now) {
  // While it is a zombie, its number names its process group and no other, and its limits can be read.
  ::kill(-pid_, SIGKILL);
  output_->drain(now);
  process_->drain_record();
  const bool exited = ended.si_code == CLD_EXITED;
  DeathFacts facts{.pid = pid_,
                   .signal = exited ? 0 : ended.si_status,
                   .code = exited ? ended.si_status : 0,
                   .activity = process_->board().activity.load(),
                   .time = now,
                   .errors = output_->last_errors(),
                   .last_error_time = output_->last_error_time()};
  // As a shell does, a wrapper passes a signal on in its exit code.
  if (is_wrapped() && facts.code > kSignalCodes && facts.code < kSignalCodes + NSIG)
    facts.signal = std::exchange(facts.code, 0) - kSignalCodes;
  std::string errors;
  for (const std::string& line : facts.errors) errors += line + "\n";
  if (now - facts.last_error_time < limits::kQuietWait) facts.shortage = sys::shortage_behind(errors, pid_);
  Account account = process_->account(now);
  rusage usage{};
  ::wait4(pid_, nullptr, 0, &usage);
  account.peak_bytes = facts.peak_bytes = static_cast<std::uint64_t>(usage.ru_maxrss) * limits::kKiB;

  const bool ended_here = kill_ && kill_->killed && facts.signal == SIGKILL;
  StackDump stacks = process_->stacks();
  if (!stacks.crashed && !ended_here) {
    // The file has only an earlier look. The user's own faulthandler would have written to stderr.
    constexpr std::array kHandled{SIGSEGV, SIGABRT, SIGBUS, SIGFPE, SIGILL};
    stacks = parse_stacks(errors, options_->package);
    if (!stacks.crashed || std::ranges::count(kHandled, facts.signal) == 0) stacks = {};
  }
  rpc::CallId overran = 0;
  if (ended_here) {
    facts.how = kill_->how;
    facts.hint = kill_->hint;
    facts.signal = kill_->signal;
    facts.activity.call = kill_->overrun.value_or(facts.activity.call);
    overran = kill_->overrun.value_or(recorder::CallNote{}).id;
  } else if (facts.signal == SIGKILL) {
    facts.out_of_memory = oom.claim(now);
  }

  facts.last_line = stacks.last_line(facts.activity.call.method());
  rpc::Exit exit{
      .signal = facts.signal,
      .code = facts.code,
      .crashed = ended_here ? !facts.how.empty() : facts.signal != 0 || facts.code != 0,
      .description = death_cause(facts),
      .hook_failed = facts.activity.phase == Phase::kShuttingDown || process_->board().hook_has_raised.load(),
      .overran = overran};
  // The stop itself goes straight to the worker, and may overtake the driver's word of it.
  const bool was_stopped = is_stopping() || facts.activity.phase >= Phase::kShuttingDown;
  const bool in_hook = exit.crashed && facts.activity.phase == Phase::kShuttingDown;
  const bool fault = !was_stopped || in_hook || (exit.crashed && facts.activity.phase == Phase::kRunning);
  if (in_hook) console.say(concat(label(), " ", exit.description));  // no call is left to fail
  ending_ = {.time = now,
             .fault = fault,
             .detail = fault ? exit.description : stop_reason_,
             .activity = facts.activity,
             .waiting_for = process_->board().waiting_for.load(),
             .stacks = std::move(stacks),
             .account = std::move(account)};
  process_.reset();
  setup_.reset();
  output_.reset();
  return exit;
}

rpc::Exit Child::never_start(const std::string& trouble, Time now) {
  if (pid_ != 0) ::kill(pid_, SIGKILL);
  rpc::Exit exit{.crashed = !is_stopping(), .description = concat("did not start: ", trouble)};
  ending_ = {.time = now, .fault = exit.crashed, .detail = exit.crashed ? exit.description : stop_reason_};
  order_.launch = {};
  setup_.reset();
  fds_.clear();
  output_.reset();
  return exit;
}

}  // namespace shoal::agent
