#include "shoal/agent/setup_process.h"

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/mapping.h"

namespace shoal::agent {

SetupProcess::SetupProcess(const sys::Command& command) {
  try {
    output_ = sys::memory_file("shoal-output", 0);
    sys::check(::fcntl(output_.get(), F_SETFL, O_APPEND), "keep a process's output");
    auto [ours, theirs] = sys::socket_pair();
    socket_.emplace(std::move(ours));
    pid_ = sys::start_process(command, std::array{theirs.get()}, {output_.get(), output_.get()});
  } catch (const Error& error) {
    ending_ = error.what();
  }
}

SetupProcess::~SetupProcess() {
  if (pid_ != 0) ::kill(-pid_, SIGKILL);
}

void SetupProcess::reap() {
  ::kill(-pid_, SIGKILL);
  int status = 0;
  ::waitpid(std::exchange(pid_, 0), &status, 0);
  socket_.reset();
  const std::string text = output();
  ending_ = concat(WIFSIGNALED(status) ? "it was killed by " + sys::signal_name(WTERMSIG(status))
                                       : concat("it exited with code ", WEXITSTATUS(status)),
                   text.empty() ? "." : ".\n", text);
}

std::string SetupProcess::output() const {
  std::string text = sys::read_end(output_, limits::kSetupOutputBytes);
  if (text.size() == limits::kSetupOutputBytes) text.erase(0, text.find('\n') + 1);
  text.erase(text.find_last_not_of('\n') + 1);
  return printable(text);
}

std::string SetupProcess::take_output() {
  std::string text = output();
  if (!text.empty()) sys::check(::ftruncate(output_.get(), 0), "keep a process's output");
  return text;
}

bool SetupProcess::is_ready() {
  if (!is_ready_ && socket_) is_ready_ = socket_->receive().has_value();
  return is_ready_ && socket_;
}

void SetupProcess::watch(sys::Poller& poller) const {
  if (socket_ && !is_ready_) socket_->watch(poller);
}

// It waits for the answer, so that the new process cannot end before it is known here.
pid_t SetupProcess::fork(const sys::Command& command, std::span<const int> inherited, sys::StdFds streams) {
  sys::Packet request{.bytes = std::to_string(command.arguments.size()), .fds = {}};
  for (const auto* words : {&command.arguments, &command.environment}) {
    for (const std::string& word : *words) request.bytes.append(1, '\0').append(word);
  }
  for (const int fd : {streams.output, streams.errors}) request.fds.push_back(sys::duplicate(fd));
  for (const int fd : inherited) request.fds.push_back(sys::duplicate(fd));
  socket_->send(std::move(request));

  if (const auto answer = socket_->receive(Clock::now() + limits::kForkWait)) return std::stoi(answer->bytes);
  ::kill(-pid_, SIGKILL);
  socket_.reset();
  throw Error(concat("the process with its preloaded modules did not fork.\n", output()));
}

}  // namespace shoal::agent
