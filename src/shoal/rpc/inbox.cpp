#include "shoal/rpc/inbox.h"

#include "shoal/base/limits.h"

namespace shoal::rpc {

std::shared_ptr<Task> Inbox::find(CallId call) {
  const auto found = tasks_.find(call);
  return found == tasks_.end() ? nullptr : found->second;
}

void Inbox::on(Invoke message) {
  auto task = std::make_shared<Task>();
  task->invoke = std::move(message);
  const auto send_for = [&task](const Blob& blob) {
    if (blob.is_here()) return;
    ++task->on_their_way;
    task->sent_for = Clock::now();
    // A failure shows when they are read.
    blob.lease()->fetch({{.size = blob.size()}},
                        [weak = std::weak_ptr(task)](const std::string& /*trouble*/) {
                          if (const auto waiting = weak.lock()) {
                            waiting->arrived.store(Clock::now());
                            --waiting->on_their_way;
                          }
                        });
  };
  send_for(task->invoke.arguments);
  for (const Blob& piece : task->invoke.pieces) send_for(piece);
  tasks_.emplace(task->invoke.call, task);
  items_.push_back({.task = std::move(task), .items = limits::kStreamWindow});
  if (allowed_) skip_to_work();
}

void Inbox::on(Feed message) {
  if (const auto task = find(message.call)) {
    task->invoke.inputs = std::move(message.inputs);
    task->invoke.fed = true;
  }
}

void Inbox::on(Resume message) {
  auto task = find(message.call);
  if (!task) return;
  if (message.items == 0) task->closing.store(true);
  if (task->invoke.kind == CallKind::kPush) return;
  const bool overtakes = task->invoke.kind == CallKind::kMethod && task->state == Task::State::kStarted;
  items_.insert(overtakes ? items_.begin() : items_.end(),
                {.kind = message.items == 0 ? WorkItem::Kind::kClose : WorkItem::Kind::kResume,
                 .task = std::move(task),
                 .items = message.items});
  if (allowed_) skip_to_work();
}

void Inbox::on(Stop /*message*/) { items_.push_back({.kind = WorkItem::Kind::kStop}); }

void Inbox::on(Mark message) {
  items_.push_back({.kind = WorkItem::Kind::kMark, .marked_for = message.call});
}

bool Inbox::hold(CallId call) {
  const auto task = find(call);
  if (!task || task->state == Task::State::kStarted) return false;
  task->state = Task::State::kHeld;
  return true;
}

void Inbox::on(Release message) {
  const auto task = find(message.call);
  if (task && task->state == Task::State::kHeld) task->state = Task::State::kQueued;
}

void Inbox::drop(CallId call) {
  const auto task = find(call);
  if (!task || task->state == Task::State::kStarted) return;
  task->state = Task::State::kDropped;
  task->invoke = {};
  tasks_.erase(call);
  skip_to_work();
}

void Inbox::allow_only(std::optional<std::set<std::string>> methods) {
  allowed_ = std::move(methods);
  items_.insert(items_.begin(), deferred_.begin(), deferred_.end());
  deferred_.clear();
  skip_to_work();
}

bool Inbox::must_defer(const Task& task) const {
  return allowed_ && task.state != Task::State::kStarted && task.invoke.kind <= CallKind::kStream &&
         task.invoke.guest == 0 && !allowed_->contains(task.invoke.method);
}

void Inbox::skip_to_work() {
  for (; !items_.empty() && items_.front().task; items_.pop_front()) {
    const Task& task = *items_.front().task;
    if (task.state == Task::State::kDropped) continue;
    if (!must_defer(task)) return;
    deferred_.push_back(std::move(items_.front()));
  }
}

bool Inbox::has_work() const {
  if (items_.empty()) return false;
  const WorkItem& next = items_.front();
  return next.kind != WorkItem::Kind::kStart ||
         (next.task->state == Task::State::kQueued && next.task->invoke.fed && !waits_for_arguments());
}

bool Inbox::waits_for_arguments() const {
  return !items_.empty() && items_.front().task && items_.front().task->on_their_way.load() > 0;
}

std::optional<WorkItem> Inbox::take_work() {
  if (!has_work()) return std::nullopt;
  WorkItem work = std::move(items_.front());
  items_.pop_front();
  if (work.task) work.task->state = Task::State::kStarted;
  skip_to_work();
  return work;
}

void Inbox::finish(CallId call) { tasks_.erase(call); }

}  // namespace shoal::rpc
