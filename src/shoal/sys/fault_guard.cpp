#include "shoal/sys/fault_guard.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <csignal>

namespace shoal::sys {
namespace {

constexpr std::array kFaults{SIGSEGV, SIGBUS};

struct Guarded {
  std::atomic<pid_t> process = 0;
  std::atomic<pthread_t> thread{};
  std::atomic<sigjmp_buf*> escape = nullptr;
  std::array<struct sigaction, kFaults.size()> handlers{};  // from before the guard
} guarded;

void restore_handlers() {
  for (std::size_t index = 0; index < kFaults.size(); ++index)
    ::sigaction(kFaults.at(index), &guarded.handlers.at(index), nullptr);
}

void on_fault(int signal, siginfo_t* info, void* /*context*/) {
  const bool was_sent = info->si_code <= 0;
  const bool is_own_thread = ::pthread_equal(guarded.thread.load(), ::pthread_self()) != 0;
  if (guarded.process.load() != ::getpid() || (was_sent && is_own_thread)) {
    restore_handlers();  // in a fork, or with a fatal signal on its way, the guard will never end
  } else if (is_own_thread) {
    siglongjmp(*guarded.escape.load(), 1);
  }
  // A true fault comes again by itself, until it meets its own handler.
  ::sched_yield();
  if (was_sent) static_cast<void>(std::raise(signal));
}

}  // namespace

FaultGuard::FaultGuard() {
  guarded.process.store(::getpid());
  guarded.thread.store(::pthread_self());
  guarded.escape.store(&escape_);
  struct sigaction action{};
  action.sa_sigaction = on_fault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  for (std::size_t index = 0; index < kFaults.size(); ++index)
    ::sigaction(kFaults.at(index), &action, &guarded.handlers.at(index));
}

FaultGuard::~FaultGuard() { restore_handlers(); }

}  // namespace shoal::sys
