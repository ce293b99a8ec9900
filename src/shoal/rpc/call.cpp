#include "shoal/rpc/call.h"

#include "shoal/base/text.h"
#include "shoal/sys/report.h"

namespace shoal::rpc {

Report::Report(CallId call, Failure failure)
    : call_(call),
      failure_(std::move(failure)),
      // The user asked for these two, so they are no news.
      seen_(failure_.printed || failure_.cause == Failure::Cause::kCancelled ||
            failure_.cause == Failure::Cause::kStopped) {}

Failure Report::failure() {
  const std::scoped_lock lock(text_mutex_);
  return failure_;
}

void Report::set_text(std::string text) {
  const std::scoped_lock lock(text_mutex_);
  failure_.text = std::move(text);
}

void Report::print_if_unread() {
  if (seen_.exchange(true)) return;
  const std::scoped_lock lock(text_mutex_);
  sys::report(concat("nobody read this error. ", failure_.text, failure_.details.empty() ? "" : "\n",
                     failure_.details));
}

void Watcher::notify(std::uint64_t token) {
  const std::scoped_lock lock(mutex_);
  if (ready_.empty()) event_.raise();
  ready_.push_back(token);
}

std::vector<std::uint64_t> Watcher::take_ready() {
  const std::scoped_lock lock(mutex_);
  event_.clear();
  return std::exchange(ready_, {});
}

}  // namespace shoal::rpc
