#include "shoal/sys/process.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <charconv>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <iterator>
#include <map>
#include <sstream>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/sys/mapping.h"

namespace shoal::sys {
namespace {

std::vector<char*> c_strings(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

std::optional<rlimit> inherited_descriptor_limit;

// A root's number is kept in RLIMIT_LOCKS, above this. Every descendant inherits that limit, its owner can
// read it from outside, and Linux has not enforced it since 2.4.
constexpr rlim_t kRootMark = rlim_t{1} << 62;

// Allocates nothing until it fails, since the parent may have other threads. `fds` become 1, 2, 3 and so on.
void exec_child(const Command& command, char** arguments, char** environment, std::span<int> fds,
                pid_t parent) {
  ::setpgid(0, 0);
  if (!die_with(parent)) return;
  sigset_t none;
  ::sigemptyset(&none);
  ::pthread_sigmask(SIG_SETMASK, &none, nullptr);

  // First out of the way, since a descriptor may sit on another's final number.
  const int first_free = 1 + static_cast<int>(fds.size());
  for (int& fd : fds) fd = check(::fcntl(fd, F_DUPFD_CLOEXEC, first_free), "pass a descriptor");
  int target = 1;
  for (const int fd : fds) check(::dup2(fd, target++), "pass a descriptor");
  if (inherited_descriptor_limit) ::setrlimit(RLIMIT_NOFILE, &*inherited_descriptor_limit);

  if (::chdir(command.directory.c_str()) < 0) throw_errno(concat("enter ", command.directory));
  environ = environment;
  ::execvp(*arguments, arguments);
  throw_errno(concat("run ", command.arguments.at(0)));
}

}  // namespace

bool die_with(pid_t parent) {
  if (rlimit mark{}; ::getrlimit(RLIMIT_LOCKS, &mark) == 0) {
    mark.rlim_cur = kRootMark + static_cast<rlim_t>(::getpid());
    ::setrlimit(RLIMIT_LOCKS, &mark);
  }
  ::prctl(PR_SET_PDEATHSIG, SIGKILL);
  return ::getppid() == parent;
}

std::vector<std::pair<pid_t, pid_t>> descendants_of(const std::set<pid_t>& roots) {
  std::vector<std::pair<pid_t, pid_t>> found;
  for (const pid_t pid : all_processes()) {
    rlimit mark{};
    if (::prlimit(pid, RLIMIT_LOCKS, nullptr, &mark) != 0 || mark.rlim_cur - kRootMark > INT_MAX) continue;
    const auto root = static_cast<pid_t>(mark.rlim_cur - kRootMark);
    // Another PID namespace may have a root with the same number.
    if (roots.contains(root) && descends_from(pid, ::getpid())) found.emplace_back(pid, root);
  }
  return found;
}

pid_t start_process(const Command& command, std::span<const int> inherited, StdFds streams) {
  std::vector<char*> arguments = c_strings(command.arguments);
  std::vector<char*> environment = c_strings(command.environment);
  std::vector fds{streams.output, streams.errors};
  fds.insert(fds.end(), inherited.begin(), inherited.end());
  const pid_t parent = ::getpid();
  const pid_t pid = check(::fork(), "start a process");
  if (pid == 0) {
    try {
      exec_child(command, arguments.data(), environment.data(), fds, parent);
    } catch (const Error& error) {
      log(error.what());
    }
    std::_Exit(127);
  }
  // Both sides do this, so that the group exists whichever runs first.
  ::setpgid(pid, pid);
  return pid;
}

void raise_descriptor_limit() {
  rlimit limit{};
  if (inherited_descriptor_limit || ::getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  inherited_descriptor_limit = limit;
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

ProcessStatus status_of(pid_t pid) {
  constexpr unsigned kExitingFlag = 0x4;  // the kernel's PF_EXITING
  const auto text = read_file(concat("/proc/", pid, "/stat"));
  if (!text || text->empty()) return {};
  // The command name is field 2, in parentheses, and may hold anything.
  std::istringstream rest(text->substr(text->rfind(')') + 1));
  const std::vector<std::string> fields(std::istream_iterator<std::string>(rest), {});
  if (fields.size() < 22) return {};
  const auto field = [&fields](std::size_t number) { return std::stoull(fields[number - 3]); };
  return ProcessStatus{.state = fields[0][0],
                       .parent = static_cast<pid_t>(field(4)),
                       .exiting = (field(9) & kExitingFlag) != 0,
                       .threads = static_cast<std::uint32_t>(field(20)),
                       .resident_bytes = field(24) * page_size()};
}

bool descends_from(pid_t pid, pid_t ancestor) {
  while (pid > 1 && pid != ancestor) pid = status_of(pid).parent;
  return pid == ancestor;
}

Duration cpu_time_of(pid_t pid) {
  clockid_t clock = 0;
  timespec used{};
  if (::clock_getcpuclockid(pid, &clock) != 0 || ::clock_gettime(clock, &used) != 0) return {};
  return std::chrono::seconds(used.tv_sec) + std::chrono::nanoseconds(used.tv_nsec);
}

bool signal_if_handled(pid_t pid, int signal) {
  constexpr std::string_view kKey = "\nSigCgt:";
  const std::string status = read_file(concat("/proc/", pid, "/status")).value_or("");
  const std::size_t line = status.find(kKey);
  if (line == std::string::npos) return false;
  const std::uint64_t caught = std::stoull(status.substr(line + kKey.size()), nullptr, 16);
  return ((caught >> (signal - 1)) & 1U) != 0 && ::syscall(SYS_tgkill, pid, pid, signal) == 0;
}

Fd watch_process([[maybe_unused]] pid_t pid) {
#ifdef SYS_pidfd_open
  if (const long fd = ::syscall(SYS_pidfd_open, pid, 0); fd >= 0) return Fd(static_cast<int>(fd));
#endif
  return {};
}

std::vector<pid_t> all_processes() {
  std::vector<pid_t> pids;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator("/proc", ignored)) {
    const std::string name = entry.path().filename();
    pid_t pid = 0;
    if (std::from_chars(name.data(), name.data() + name.size(), pid).ec == std::errc{}) pids.push_back(pid);
  }
  return pids;
}

std::vector<pid_t> children_of(pid_t parent) {
  // /proc/PID/task/TID/children would be quicker, but not every kernel has it.
  std::vector<pid_t> children = all_processes();
  std::erase_if(children, [parent](pid_t pid) { return status_of(pid).parent != parent; });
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
