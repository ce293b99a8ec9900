#include "shoal/sys/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <charconv>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <sstream>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::sys {
namespace {

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

void become(const Command& command, std::span<const int> inherited, pid_t parent) {
  ::setpgid(0, 0);
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (::getppid() != parent) return;
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);

  // First out of the way, since a descriptor may sit on another's final number.
  const int first_free = kFirstInheritedFd + static_cast<int>(inherited.size());
  std::vector<int> moved;
  for (const int fd : inherited)
    moved.push_back(check(::fcntl(fd, F_DUPFD_CLOEXEC, first_free), "pass a descriptor"));
  int target = kFirstInheritedFd;
  for (const int fd : moved) check(::dup2(fd, target++), "pass a descriptor");

  check(::chdir(command.directory.c_str()), concat("enter ", command.directory));
  ::execve(command.arguments.at(0).c_str(), c_strings(command.arguments).data(),
           c_strings(command.environment).data());
  throw_errno(concat("run ", command.arguments[0]));
}

struct Status {
  pid_t parent = 0;
  unsigned flags = 0;
};

std::optional<Status> status_of(pid_t pid) {
  const auto text = read_file(concat("/proc/", pid, "/stat"));
  if (!text || text->empty()) return std::nullopt;
  // The command name comes first, in parentheses, and may hold anything.
  std::istringstream fields(text->substr(text->rfind(')') + 1));
  Status status;
  std::string skipped;
  fields >> skipped >> status.parent >> skipped >> skipped >> skipped >> skipped >> status.flags;
  return status;
}

}  // namespace

pid_t start_process(const Command& command, std::span<const int> inherited) {
  const pid_t parent = ::getpid();
  const pid_t pid = check(::fork(), "start a process (see `ulimit -u`)");
  if (pid == 0) {
    try {
      become(command, inherited, parent);
    } catch (const Error& error) {
      log(error.what());
    }
    std::_Exit(127);
  }
  // Both sides do this, so that the group exists whichever runs first.
  ::setpgid(pid, pid);
  return pid;
}

Fd watch_process([[maybe_unused]] pid_t pid) {
#ifdef SYS_pidfd_open
  if (const long fd = ::syscall(SYS_pidfd_open, pid, 0); fd >= 0) return Fd(static_cast<int>(fd));
#endif
  return {};
}

bool is_exiting(pid_t pid) {
  constexpr unsigned kExitingFlag = 0x4;  // the kernel's PF_EXITING
  const auto status = status_of(pid);
  return status && (status->flags & kExitingFlag) != 0;
}

std::vector<pid_t> children_of(pid_t parent) {
  // /proc/PID/task/TID/children would be quicker, but not every kernel has it.
  std::vector<pid_t> children;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string name = entry.path().filename();
    pid_t pid = 0;
    if (std::from_chars(name.data(), name.data() + name.size(), pid).ec != std::errc{}) continue;
    if (const auto status = status_of(pid); status && status->parent == parent) children.push_back(pid);
  }
  return children;
}

std::string signal_name(int number) {
  static const std::map<int, const char*> names{
      {SIGABRT, "SIGABRT"}, {SIGALRM, "SIGALRM"}, {SIGBUS, "SIGBUS"},   {SIGFPE, "SIGFPE"},
      {SIGHUP, "SIGHUP"},   {SIGILL, "SIGILL"},   {SIGINT, "SIGINT"},   {SIGKILL, "SIGKILL"},
      {SIGPIPE, "SIGPIPE"}, {SIGPROF, "SIGPROF"}, {SIGQUIT, "SIGQUIT"}, {SIGSEGV, "SIGSEGV"},
      {SIGSYS, "SIGSYS"},   {SIGTERM, "SIGTERM"}, {SIGTRAP, "SIGTRAP"}, {SIGUSR1, "SIGUSR1"},
      {SIGUSR2, "SIGUSR2"}, {SIGXCPU, "SIGXCPU"}, {SIGXFSZ, "SIGXFSZ"}, {SIGVTALRM, "SIGVTALRM"}};
  const auto found = names.find(number);
  return found == names.end() ? concat("signal ", number) : found->second;
}

}  // namespace shoal::sys
