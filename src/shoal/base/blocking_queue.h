#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "shoal/base/clock.h"

namespace shoal {

// Hands items to a thread that waits for them. Thread-safe.
template <class Item>
class BlockingQueue {
 public:
  void push(Item item) {
    const std::scoped_lock lock(mutex_);
    items_.push_back(std::move(item));
    changed_.notify_one();
  }

  // Nothing once it is closed, even if items are left. At the deadline it gives `at_deadline`.
  std::optional<Item> pop(Time deadline = kNever, Item at_deadline = {}) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_until(lock, deadline, [this] { return is_closed_ || !items_.empty(); }))
      return at_deadline;
    if (is_closed_) return std::nullopt;
    Item item = std::move(items_.front());
    items_.pop_front();
    return item;
  }

  void close() {
    const std::scoped_lock lock(mutex_);
    is_closed_ = true;
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Item> items_;
  bool is_closed_ = false;
};

}  // namespace shoal
