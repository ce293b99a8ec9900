#include "shoal/agent/tracked_process.h"

#include <algorithm>

#include "shoal/base/ranges.h"
#include "shoal/rpc/agent_messages.h"

namespace shoal::agent {
namespace {

JsonObject json_of(const recorder::Topic& topic) {
  return JsonObject()
      .add("name", topic.name())
      .add("kind", static_cast<unsigned>(topic.kind))
      .add("guest", topic.guest);
}

}  // namespace

void Account::add_to(JsonObject& json) const {
  const auto since = [this](Duration then) { return std::max(0.0, seconds_in(now - then)); };
  const auto methods = transformed(totals, [&](const recorder::Total& total) {
    return json_of(total.topic)
        .add("calls", total.calls)
        .add("raised", total.raised)
        .add("queued", total.queued)
        .add("moving", total.moving)
        .add("running", total.running)
        .add("longest", total.longest)
        .add("busy", total.busy)
        .add("since_last", since(total.last_end));
  });
  const auto begun = transformed(open, [&](const recorder::Event& event) {
    return json_of(event.topic)
        .add("id", event.id)
        .add("parent", event.parent)
        .add("start_ns", event.start.count())
        .add("seconds", since(event.start))
        .add("queued", event.queued.count());
  });
  json.add("age", seconds_in(age))
      .add("waited_seconds", seconds_in(waited))
      .add("waiting_seconds", seconds_in(waiting))
      .add("cpu_seconds", seconds_in(cpu))
      .add("peak_bytes", peak_bytes)
      .add("totals", methods)
      .add("open", begun);
}

TrackedProcess::TrackedProcess(pid_t pid, std::vector<sys::Fd>& fds, std::string record_path,
                               std::string package)
    : StackSource(pid, rpc::take(fds, rpc::WorkerFd::kStacks), std::move(package)),
      python_(pid),
      record_(rpc::take(fds, rpc::WorkerFd::kRecorder), std::move(record_path)),
      cpu_before_(sys::cpu_time_of(pid)) {}

pid_t TrackedProcess::pid() const {
  // From another namespace, the number would name another process.
  if (const pid_t told = board().pid.load();
      told != 0 && told != python_ && sys::descends_from(told, python_))
    python_ = told;
  return python_;
}

void TrackedProcess::sample_cpu(Time now) {
  if (now - sampled_at_ < limits::kCpuSample) return;
  const Duration cpu =
      std::max(cpu_, sys::cpu_time_of(pid()) - cpu_before_);  // it reads zero once it is gone
  recent_cores_ =
      seconds_in(cpu - std::exchange(cpu_, cpu)) / seconds_in(now - std::exchange(sampled_at_, now));
}

Account TrackedProcess::account(Time now) const {
  const auto since = [now](Time then) { return std::max(Duration::zero(), now - then); };
  const recorder::Waits waits = board().waits.load();
  const Duration waiting = waits.since == Time{} ? Duration::zero() : since(waits.since);
  return {.age = since(began_),
          .now = record_.recorder().on_runs_clock(now),
          .waited = waits.past + waiting,
          .waiting = waiting,
          .cpu = std::max(cpu_, sys::cpu_time_of(pid()) - cpu_before_),
          .totals = record_.recorder().totals(),
          .open = record_.recorder().open_events()};
}

}  // namespace shoal::agent
