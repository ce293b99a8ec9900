#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

#include "shoal/base/clock.h"
#include "shoal/base/noncopyable.h"
#include "shoal/sys/poller.h"
#include "shoal/wire/bell.h"

namespace shoal::rpc {

// One lock over a process's call state, and the threads that move it forward.
//
// A thread that waits for a result reads the links itself, so an answer costs no hop between threads. One
// background thread takes over for what cannot wait until somebody does. Nothing that runs under the lock
// blocks, or touches Python.
class Reactor {
 public:
  // All of these run under the lock.
  class Owner : public Interface {
   public:
    // Handles the frames that have arrived.
    virtual void read_links() = 0;
    // Finishes what a change of state began. True while every frame must be handled as it comes.
    virtual bool settle() = 0;
    // On the background thread. Returns when to come again at the latest.
    virtual Time do_background_work(Time now) = 0;
    // Adds descriptors that also wake the background thread.
    virtual void watch(sys::Poller& /*poller*/) {}
  };

  // How many more frames must arrive, at the least, before a wait can end. Zero ends it.
  using Missing = std::function<std::size_t()>;

  Reactor(Owner& owner, wire::Bell bell) : owner_(&owner), bell_(std::move(bell)) {}

  // The owner calls these last in its constructor and first in its destructor.
  void start();
  void stop();

  // Runs `change` under the lock, and then whatever follows from it. Returns what `change` does.
  template <class Change>
  auto locked(const Change& change) {
    const std::scoped_lock lock(mutex_);
    if constexpr (std::is_void_v<decltype(change())>) {
      change();
      settle();
    } else {
      auto result = change();
      settle();
      return result;
    }
  }

  // For under the lock: reads the links, if the bell has rung. Returns whether it has.
  bool read_news();
  // Reads the links first.
  template <class Change>
  auto updated(const Change& change) {
    return locked([&] {
      if (read_news()) settle();
      return change();
    });
  }

  // False at the deadline, and may be after a signal.
  bool wait(const Missing& missing, Time deadline);
  // For a condition that any frame may meet.
  template <class Condition>
  bool wait_until(const Condition& is_met, Time deadline) {
    return wait([&is_met] { return is_met() ? 0U : 1U; }, deadline);
  }

  // For the background thread: whether this descriptor is what woke it.
  [[nodiscard]] bool was_ready(int fd) const { return poller_.was_ready(fd); }
  void wake_background() const { bell_.event().raise(); }
  [[nodiscard]] const wire::Bell& bell() const { return bell_; }
  // For under the lock. It is flushed before the lock is released.
  wire::WakeBatch& wakes() { return wakes_; }

 private:
  struct Waiter {
    const Missing* missing;
    std::atomic<std::uint32_t> woken = 0;
  };

  void settle();
  void lead(std::unique_lock<std::mutex>& lock, Waiter& self, Time deadline);
  void follow(std::unique_lock<std::mutex>& lock, Waiter& self, Time deadline);
  void run_background();

  Owner* owner_;
  wire::Bell bell_;
  wire::WakeBatch wakes_;
  std::mutex mutex_;
  std::uint64_t rings_seen_ = 0;
  bool eager_ = false;
  bool stopping_ = false;
  Waiter* sleeping_leader_ = nullptr;
  bool has_leader_ = false;
  std::vector<Waiter*> followers_;
  sys::Poller poller_;
  std::thread background_;
};

}  // namespace shoal::rpc
