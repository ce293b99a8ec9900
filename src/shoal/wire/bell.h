#pragma once

#include <atomic>
#include <cstdint>

#include "shoal/base/clock.h"
#include "shoal/sys/mapping.h"
#include "shoal/wire/link.h"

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
  Bell() : file_(create_memory()), memory_(file_, 0, sizeof(State)) {}
  Bell(const sys::Fd& memory, sys::Event event);
  [[nodiscard]] const sys::Fd& file() const { return file_; }

  // For anyone, after writing a frame.
  void ring(Urgency urgency) const;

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

  struct State {
    std::atomic<std::uint64_t> count;
    std::atomic<std::uint64_t> wake_at;
    std::atomic<std::uint32_t> waiter;
    std::atomic<bool> eager;
    std::atomic<bool> event_raised;
  };

  [[nodiscard]] State& state() const { return memory_.as<State>(); }
  bool spin_until(std::uint64_t goal);

  sys::Fd file_;
  sys::Mapping memory_;
  sys::Event event_;
  unsigned spins_to_skip_ = 0;
  unsigned next_skip_ = 1;
};

}  // namespace shoal::wire
