#include "shoal/wire/bell.h"

#include <sched.h>

#include <algorithm>

#include "shoal/base/limits.h"
#include "shoal/sys/thread.h"

// Every access is sequentially consistent. A ringer writes the count and then reads who is there; the owner
// writes who is there and then reads the count. So at least one of them sees the other.
namespace shoal::wire {

sys::Fd Bell::create_memory() { return sys::memory_file("shoal-bell", sizeof(State)); }

Bell::Bell(const sys::Fd& memory, sys::Event event)
    : memory_(memory, 0, sizeof(State)), event_(std::move(event)) {}

void Bell::ring(Urgency urgency) const {
  State& bell = state();
  const std::uint64_t weight = urgency == Urgency::kNow ? kUrgentWeight : 1;
  std::uint64_t count = bell.count.fetch_add(weight) + weight;
  if (urgency == Urgency::kNever) return;
  const bool urgent = urgency == Urgency::kNow || bell.eager.load();
  if (urgent && weight == 1) count = bell.count.fetch_add(kUrgentWeight) + kUrgentWeight;

  std::uint32_t waiter = bell.waiter.load();
  if (waiter == kAsleep) {
    if (count >= bell.wake_at.load() && bell.waiter.compare_exchange_strong(waiter, kAwake)) {
      sys::futex_wake(bell.waiter);
    }
  } else if (waiter == kAbsent && urgent && !bell.event_raised.exchange(true)) {
    event_.raise();
  }
}

void Bell::clear_event() const {
  event_.clear();
  state().event_raised.store(false);
}

bool Bell::wait(std::uint64_t seen, std::size_t frames, Time deadline) {
  State& bell = state();
  const std::uint64_t goal = seen + std::min<std::uint64_t>(frames, kUrgentWeight);
  if (spin_until(goal)) return true;
  bell.wake_at.store(goal);
  bell.waiter.store(kAsleep);
  const bool woken = count() >= goal || sys::futex_wait(bell.waiter, kAsleep, deadline);
  bell.waiter.store(kAwake);
  return woken;
}

// Spinning pays only while answers come quickly and nobody needs the core, so each miss doubles the number
// of waits that go straight to sleep. Yielding lets a peer on the same core run at once.
bool Bell::spin_until(std::uint64_t goal) {
  constexpr unsigned kLongestSkip = 256;
  if (spins_to_skip_ > 0) {
    --spins_to_skip_;
    return false;
  }
  for (const Time end = Clock::now() + limits::kSpin; Clock::now() < end; ::sched_yield()) {
    if (count() >= goal) {
      next_skip_ = std::max(1U, next_skip_ / 2);
      return true;
    }
  }
  spins_to_skip_ = next_skip_;
  next_skip_ = std::min(kLongestSkip, next_skip_ * 2);
  return false;
}

}  // namespace shoal::wire
