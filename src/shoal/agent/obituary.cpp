#include "shoal/agent/obituary.h"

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

std::string how(const Remains& remains) {
  if (!remains.how.empty()) return remains.how;
  if (remains.signal == 0) return concat("exited with code ", remains.code);
  if (remains.out_of_memory == Verdict::kYes) return "ran out of memory and was killed by SIGKILL";
  if (remains.out_of_memory == Verdict::kProbably)
    return "probably ran out of memory, and was killed by SIGKILL";
  return "was killed by " + sys::signal_name(remains.signal);
}

std::string when(const Remains& remains) {
  const recorder::Activity& activity = remains.activity;
  const std::string call = rpc::call_title(activity.call.method(), activity.call.id);
  switch (activity.phase) {
    case Phase::kPreparing:
      return "while starting";
    case Phase::kWaiting:
      return "before its constructor";
    case Phase::kImporting:
      return "while importing its class";
    case Phase::kIdle:
      return concat("while idle, ", time_span(remains.time - activity.since), " after ", call);
    case Phase::kShuttingDown:
      return "during __shoal_shutdown__()";
    case Phase::kExiting:
      return "while exiting";
    default:
      return concat("during ", call,
                    activity.open_calls > 1 ? concat(", one of ", activity.open_calls, " open calls") : "");
  }
}

std::string hint_for_sigkill(const Remains& remains) {
  const std::string size = concat("It had grown to ", byte_size(remains.peak_bytes));
  if (remains.out_of_memory == Verdict::kNo) {
    return size +
           ", but the kernel killed nothing for memory. Look for `kill -9`, a scheduler or a memory daemon.";
  }
  const sys::MemoryLimit limit = sys::memory_limit();
  const std::string holder = limit.cgroup.empty() ? "this machine" : "its cgroup";
  return concat(size, ", and the limit for all processes in ", holder, " is ", byte_size(limit.bytes),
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

std::string hint(const Remains& remains) {
  if (!remains.how.empty()) return remains.hint;
  if (!remains.shortage.empty() &&
      (remains.signal == 0 || remains.signal == SIGABRT || remains.signal == SIGSEGV))
    return remains.shortage;
  switch (remains.signal) {
    case 0:
      return remains.activity.phase == Phase::kPreparing
                 ? ""
                 : "Look for os._exit(), exit() in native code, or sys.exit() in a signal handler.";
    case SIGALRM:
      return "A timer fired with no handler. Look for signal.alarm() in this code or a library it calls.";
    case SIGVTALRM:
    case SIGPROF:
      return "A timer fired with no handler. Look for signal.setitimer() in this code, or for a profiler.";
    case SIGKILL:
      return hint_for_sigkill(remains);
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

std::string stderr_lines(const Remains& remains) {
  constexpr const char* kIndent = "\n           ";
  if (remains.errors.empty()) return "(empty)";
  const Duration age = remains.time - remains.last_error_time;
  std::string text =
      age > limits::kQuietWait ? concat("(last written ", time_span(age), " before)", kIndent) : "";
  const std::size_t first =
      remains.errors.size() - std::min(remains.errors.size(), limits::kShownStderrLines);
  for (std::size_t index = first; index < remains.errors.size(); ++index)
    text += concat(index == first ? "" : kIndent, remains.errors[index]);
  return text;
}

}  // namespace

std::string obituary(const Remains& remains) {
  std::string text = concat("(pid ", remains.pid, ") ", how(remains), " ", when(remains), ".");
  if (!remains.last_line.empty()) text += concat("\n  last at  ", remains.last_line);
  text += concat("\n  stderr   ", stderr_lines(remains));
  if (const std::string advice = hint(remains); !advice.empty()) text += concat("\n  ", advice);
  return printable(text);
}

}  // namespace shoal::agent
