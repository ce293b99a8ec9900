// Usage: futex WORKERS WARM_UP_SECONDS MEASURE_SECONDS
//
// Prints the median seconds to wake WORKERS processes and hear back from all of them. Nobody spins.

#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <cstdio>
#include <new>
#include <string>
#include <vector>

namespace {

using Word = std::atomic<uint32_t>;

struct Shared {
  alignas(64) Word round;
  alignas(64) Word pending;
  std::atomic<bool> stopping;
};

// std::atomic::wait is private to a process.
void sleep_while(Word& word, uint32_t value) { syscall(SYS_futex, &word, FUTEX_WAIT, value, nullptr); }
void wake_all(Word& word) { syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX); }

[[noreturn]] void serve(Shared& shared) {
  for (uint32_t seen = 0;; ++seen) {
    while (shared.round == seen) sleep_while(shared.round, seen);
    if (shared.stopping) _exit(0);
    if (--shared.pending == 0) wake_all(shared.pending);
  }
}

void start_round(Shared& shared) {
  ++shared.round;
  wake_all(shared.round);
}

double median_round_trip(Shared& shared, uint32_t workers, double seconds) {
  using Clock = std::chrono::steady_clock;
  std::vector<double> samples;
  double spent = 0;
  while (samples.empty() || spent < seconds) {
    const auto start = Clock::now();
    shared.pending = workers;
    start_round(shared);
    while (const uint32_t left = shared.pending) sleep_while(shared.pending, left);
    samples.push_back(std::chrono::duration<double>(Clock::now() - start).count());
    spent += samples.back();
  }
  std::ranges::sort(samples);
  return samples[samples.size() / 2];
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 4) {
    std::fputs("usage: futex WORKERS WARM_UP_SECONDS MEASURE_SECONDS\n", stderr);
    return 2;
  }
  const auto workers = static_cast<uint32_t>(std::stoul(argv[1]));
  void* memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) {
    std::perror("mmap");
    return 1;
  }
  Shared& shared = *new (memory) Shared();

  uint32_t started = 0;
  for (; started < workers; ++started) {
    const pid_t pid = fork();
    if (pid == 0) serve(shared);
    if (pid < 0) {
      std::perror("fork");
      break;
    }
  }
  if (started == workers) {
    median_round_trip(shared, workers, std::stod(argv[2]));
    std::printf("%.9f\n", median_round_trip(shared, workers, std::stod(argv[3])));
  }

  shared.stopping = true;
  start_round(shared);
  while (wait(nullptr) > 0) {
  }
  return started == workers ? 0 : 1;
}
