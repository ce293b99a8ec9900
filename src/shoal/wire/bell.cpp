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
    : memory_(std::make_shared<sys::Mapping>(memory, 0, sizeof(State))),
      state_(&memory_->as<State>()),
      futex_(&state_->own_futex),
      event_(std::move(event)) {}

Bell::Bell(const sys::Fd& memory, sys::Event event, const Bell& sender, std::uint32_t worker)
    : Bell(memory, std::move(event)) {
  senders_memory_ = sender.memory_;
  futex_ = &sender.state().workers_futexes[worker / kWorkersPerFutex % kWorkersFutexes];
  bit_ = 1U << (worker % kWorkersPerFutex);
}

void Bell::ring(Urgency urgency) const {
  state().count.fetch_add(urgency == Urgency::kNow ? kUrgentWeight : 1);
  if (urgency == Urgency::kNever) return;
  WakeBatch at_once;
  wake(urgency == Urgency::kNow, at_once);
}

void Bell::wake(bool is_urgent, WakeBatch& batch) const {
  State& bell = state();
  if (!is_urgent && bell.eager.load()) {
    is_urgent = true;
    bell.count.fetch_add(kUrgentWeight);
  }
  std::uint32_t waiter = bell.waiter.load();
  if (waiter == kAsleep) {
    if (count() >= bell.wake_at.load() && bell.waiter.compare_exchange_strong(waiter, kAwake))
      batch.add(*futex_, bit_);
  } else if (waiter == kAbsent && is_urgent && !bell.event_raised.exchange(true)) {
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
  bool woken = true;
  // The futex also changes for others, and a wake-up may be left over from an earlier wait.
  while (woken) {
    const std::uint32_t turn = futex_->load();
    bell.waiter.store(kAsleep);
    if (count() >= goal) break;
    woken = sys::futex_wait(*futex_, turn, deadline, bit_);
    if (count() >= goal) break;
  }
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
