#include "shoal/rpc/reactor.h"

#include "shoal/sys/thread.h"

namespace shoal::rpc {

void Reactor::start() {
  background_ = sys::start_thread("shoal", [this] { run_background(); });
}

void Reactor::stop() {
  if (!background_.joinable()) return;
  locked([this] { stopping_ = true; });
  wake_background();
  background_.join();
}

bool Reactor::read_news() {
  const std::uint64_t rings = bell_.count();
  if (rings == rings_seen_) return false;
  rings_seen_ = rings;
  owner_->read_links();
  return true;
}

void Reactor::settle() {
  while (true) {
    const bool eager = owner_->settle() || !followers_.empty();
    if (eager == eager_) break;
    eager_ = eager;
    bell_.set_eager(eager);
    // Frames from before the change woke nobody.
    if (!eager || !read_news()) break;
  }
  wakes_.flush();
  if (sleeping_leader_ != nullptr && (*sleeping_leader_->missing)() == 0) {
    sleeping_leader_ = nullptr;
    bell_.ring(wire::Urgency::kNow);
  }
  for (Waiter* follower : followers_) {
    if ((*follower->missing)() == 0 && follower->woken.exchange(1) == 0) sys::futex_wake(follower->woken);
  }
}

bool Reactor::wait(const Missing& missing, Time deadline) {
  std::unique_lock lock(mutex_);
  if (read_news()) settle();
  if (missing() == 0) return true;
  if (deadline == Time::min()) return false;
  Waiter self{.missing = &missing};
  if (has_leader_) {
    follow(lock, self, deadline);
  } else {
    lead(lock, self, deadline);
  }
  read_news();
  settle();
  return missing() == 0;
}

void Reactor::lead(std::unique_lock<std::mutex>& lock, Waiter& self, Time deadline) {
  has_leader_ = true;
  bell_.begin_waiting();
  for (std::size_t frames = (*self.missing)(); frames > 0; frames = (*self.missing)()) {
    const std::uint64_t seen = rings_seen_;
    sleeping_leader_ = &self;
    lock.unlock();
    const bool rang = bell_.wait(seen, frames, deadline);
    lock.lock();
    sleeping_leader_ = nullptr;
    if (read_news()) settle();
    // Other calls' frames may keep coming for ever.
    if (!rang || ((*self.missing)() > 0 && Clock::now() >= deadline)) break;
  }
  bell_.end_waiting();
  has_leader_ = false;
}

// The leader, or after it the background thread, reads the links and wakes each follower when it is due.
void Reactor::follow(std::unique_lock<std::mutex>& lock, Waiter& self, Time deadline) {
  followers_.push_back(&self);
  settle();
  lock.unlock();
  sys::futex_wait(self.woken, 0, deadline);
  lock.lock();
  std::erase(followers_, &self);
}

void Reactor::run_background() {
  std::unique_lock lock(mutex_);
  const int event = bell_.event().fd().get();
  while (!stopping_) {
    if (was_ready(event)) bell_.clear_event();
    read_news();
    const Time next = owner_->do_background_work(Clock::now());
    settle();
    poller_.watch(event);
    owner_->watch(poller_);
    lock.unlock();
    poller_.wait(next);
    lock.lock();
  }
}

}  // namespace shoal::rpc
