#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <memory>

#include "shoal/base/clock.h"
#include "shoal/sys/mapping.h"
#include "shoal/wire/link.h"
#include "shoal/wire/wake_batch.h"

namespace shoal::wire {

// How a process's peers tell it that frames have arrived, with as few system calls as possible.
//
// At most one of its threads is the waiter, who sleeps on a futex until a chosen number of frames has
// come. With no waiter, urgent frames raise an eventfd for a background thread and the rest just wait.
// Peers only ever add to a counter, so their death leaves nothing half done.
class Bell {
 public:
  static sys::Fd create_memory();
  // A new one, which keeps its file for those who are to ring it.
  Bell() : Bell(create_memory()) {}
  Bell(const sys::Fd& memory, sys::Event event);
  // A worker's. Its futex lies in the bell of the process that sends it calls, and its neighbours share it,
  // so that a call to many of them takes few system calls.
  Bell(const sys::Fd& memory, sys::Event event, const Bell& sender, std::uint32_t worker);
  [[nodiscard]] const sys::Fd& file() const { return file_; }

  // For anyone, after writing a frame.
  void ring(Urgency urgency) const;
  // After a ring with Urgency::kNever, does the rest of one with kWhenAwaited, but for the system call.
  void wake_with(WakeBatch& batch) const { wake(false, batch); }

  // The rest is for the bell's own process.

  // Changes with every ring.
  [[nodiscard]] std::uint64_t count() const { return state().count.load(); }
  // Treats every frame as urgent. Look at count() after turning it on.
  void set_eager(bool eager) const { state().eager.store(eager); }
  // Look at count() after leaving: urgent frames until then were the waiter's to take.
  void begin_waiting() const { state().waiter.store(kAwake); }
  void end_waiting() const { state().waiter.store(kAbsent); }
  // Waits for `frames` rings since count() was `seen`, or an urgent one. False at the deadline or a signal.
  bool wait(std::uint64_t seen, std::size_t frames, Time deadline);

  [[nodiscard]] const sys::Event& event() const { return event_; }
  // Call when the event has fired, before looking at count().
  void clear_event() const;

 private:
  static constexpr std::uint32_t kAbsent = 0;
  static constexpr std::uint32_t kAwake = 1;
  static constexpr std::uint32_t kAsleep = 2;
  // An urgent ring counts as more frames than anyone waits for.
  static constexpr std::uint64_t kUrgentWeight = 1U << 20U;
  // To wake one sleeper, the kernel looks at all that share its futex.
  static constexpr std::uint32_t kWorkersPerFutex = 16;
  // Workers that come to the same futex and bit wake each other in vain, and no worse.
  static constexpr std::uint32_t kWorkersFutexes = 512;
  static constexpr std::size_t kCacheLine = 64;

  struct State {
    std::atomic<std::uint64_t> count;
    std::atomic<std::uint64_t> wake_at;
    std::atomic<std::uint32_t> waiter;
    std::atomic<bool> eager;
    std::atomic<bool> event_raised;
    std::atomic<std::uint32_t> own_futex;
    alignas(kCacheLine) std::array<std::atomic<std::uint32_t>, kWorkersFutexes> workers_futexes;
  };

  explicit Bell(sys::Fd file) : Bell(file, {}) { file_ = std::move(file); }
  [[nodiscard]] State& state() const { return *state_; }
  void wake(bool is_urgent, WakeBatch& batch) const;
  bool spin_until(std::uint64_t goal);

  sys::Fd file_;
  std::shared_ptr<sys::Mapping> memory_;
  std::shared_ptr<sys::Mapping> senders_memory_;
  State* state_;
  std::atomic<std::uint32_t>* futex_;
  std::uint32_t bit_ = 1;
  sys::Event event_;
  unsigned spins_to_skip_ = 0;
  unsigned next_skip_ = 1;
};

}  // namespace shoal::wire
