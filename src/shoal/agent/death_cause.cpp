#include "shoal/agent/death_cause.h"

#include <sys/statvfs.h>

#include <algorithm>
#include <csignal>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/rpc/messages.h"
#include "shoal/sys/process.h"
#include "shoal/sys/resources.h"

namespace shoal::agent {
namespace {

using recorder::Phase;
using Verdict = OomWatch::Verdict;

std::string how(const DeathFacts& facts) {
  if (!facts.how.empty()) return facts.how;
  if (facts.signal == 0) return concat("exited with code ", facts.code);
  if (facts.out_of_memory == Verdict::kYes) return "ran out of memory and was killed by SIGKILL";
  if (facts.out_of_memory == Verdict::kProbably)
    return "probably ran out of memory, and was killed by SIGKILL";
  return "was killed by " + sys::signal_name(facts.signal);
}

std::string when(const DeathFacts& facts) {
  const recorder::Activity& activity = facts.activity;
  const std::string call = rpc::call_title(activity.call.method(), activity.call.id);
  switch (activity.phase) {
    case Phase::kPreparing:
      return "while starting";
    case Phase::kWaiting:
      return "before its constructor";
    case Phase::kImporting:
      return "while importing its class";
    case Phase::kIdle:
      return concat("while idle, ", time_span(facts.time - activity.since), " after ", call);
    case Phase::kShuttingDown:
      return "during __shoal_shutdown__()";
    case Phase::kExiting:
      return "while exiting";
    default:
      return concat("during ", call,
                    activity.open_calls > 1 ? concat(", one of ", activity.open_calls, " open calls") : "");
  }
}

std::string hint_for_sigkill(const DeathFacts& facts) {
  const std::string size = concat("It had grown to ", byte_size(facts.peak_bytes));
  if (facts.out_of_memory == Verdict::kNo) {
    return size +
           ", but the kernel killed nothing for memory. Look for `kill -9`, a scheduler or a memory daemon.";
  }
  const sys::MemoryLimit limit = sys::memory_limit();
  const std::string scope = limit.cgroup.empty() ? "this machine" : "its cgroup";
  return concat(size, ", and the limit for all processes in ", scope, " is ", byte_size(limit.bytes),
                ". Use less memory, or ask for more.");
}

std::string hint_for_sigbus() {
  std::string hint = "A mapped file was cut short, or its file system is full.";
  if (struct statvfs shared{}; ::statvfs("/dev/shm", &shared) == 0) {
    hint +=
        concat(" /dev/shm, which DataLoader and NCCL use, has ", byte_size(shared.f_bavail * shared.f_frsize),
               " free of ", byte_size(shared.f_blocks * shared.f_frsize), ".");
  }
  return hint;
}

std::string hint(const DeathFacts& facts) {
  if (!facts.how.empty()) return facts.hint;
  if (!facts.shortage.empty() && (facts.signal == 0 || facts.signal == SIGABRT || facts.signal == SIGSEGV))
    return facts.shortage;
  switch (facts.signal) {
    case 0:
      return facts.activity.phase == Phase::kPreparing
                 ? ""
                 : "Look for os._exit(), exit() in native code, or sys.exit() in a signal handler.";
    case SIGALRM:
      return "A timer fired with no handler. Look for signal.alarm() in this code or a library it calls.";
    case SIGVTALRM:
    case SIGPROF:
      return "A timer fired with no handler. Look for signal.setitimer() in this code, or for a profiler.";
    case SIGKILL:
      return hint_for_sigkill(facts);
    case SIGBUS:
      return hint_for_sigbus();
    case SIGSEGV:
    case SIGFPE:
      return "Native code crashed, or the stack overflowed.";
    case SIGILL:
      return "A library may have been built for a newer processor than this one.";
    case SIGXCPU:
      return "It used up its CPU time. See `ulimit -t`.";
    case SIGUSR1:
    case SIGUSR2:
      return "Nothing handled this signal. Schedulers send it as a warning, such as SLURM with --signal.";
    default:
      return "";
  }
}

std::string stderr_lines(const DeathFacts& facts) {
  constexpr const char* kIndent = "\n           ";
  if (facts.errors.empty()) return "(empty)";
  const Duration age = facts.time - facts.last_error_time;
  std::string text =
      age > limits::kQuietWait ? concat("(last written ", time_span(age), " before)", kIndent) : "";
  const std::size_t first = facts.errors.size() - std::min(facts.errors.size(), limits::kShownStderrLines);
  for (std::size_t index = first; index < facts.errors.size(); ++index)
    text += concat(index == first ? "" : kIndent, facts.errors[index]);
  return text;
}

}  // namespace

std::string death_cause(const DeathFacts& facts) {
  std::string text = concat("(pid ", facts.pid, ") ", how(facts), " ", when(facts), ".");
  if (!facts.last_line.empty()) text += concat("\n  last at  ", facts.last_line);
  text += concat("\n  stderr   ", stderr_lines(facts));
  if (const std::string advice = hint(facts); !advice.empty()) text += concat("\n  ", advice);
  return printable(text);
}

}  // namespace shoal::agent
