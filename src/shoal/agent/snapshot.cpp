#include "shoal/agent/snapshot.h"

#include "shoal/base/json.h"
#include "shoal/base/ranges.h"

namespace shoal::agent {
namespace {

using recorder::Phase;

double seconds(Duration span) { return std::max(0.0, seconds_in(span)); }

JsonObject json_of_call(const rpc::CallSurvey& call, Time now) {
  return JsonObject()
      .add("id", call.id)
      .add("method", call.method)
      .add("stream", call.kind == rpc::CallKind::kStream)
      .add("push", call.kind == rpc::CallKind::kPush)
      .add("failed", call.failed)
      .add("is_async", call.is_async)
      .add("parent", call.parent)
      .add("seconds", seconds(now.time_since_epoch() - Duration(call.sent_ns)))
      .add("pool", call.pool)
      .add("queue", call.queue)
      .add("count", call.count)
      .add("key", call.key)
      .add("key_holder", call.key_holder)
      .add("behind", call.behind)
      .add("finished", call.finished)
      .add("missing", call.missing);
}

void add_call(JsonObject& json, const recorder::Activity& activity, Time now) {
  json.add("call", activity.call.id)
      .add("method", activity.call.method())
      .add("open_calls", activity.open_calls)
      .add("call_seconds", activity.open_calls > 0 ? seconds(now - activity.since) : 0);
}

void add_process(JsonObject& json, const TrackedProcess& process, const Examination::Finding* finding,
                 FrameNumbers* written = nullptr) {
  const auto status = sys::status_of(process.pid());
  const recorder::Board& board = process.board();
  json.add("waiting_for", board.waiting_for.load())
      .add("at_breakpoint", board.at_breakpoint.load())
      .add("is_fetching", board.fetches_inputs.load() ||
                              (board.lacks_arguments.load() && board.activity.load().open_calls == 0))
      .add("process_state", std::string(1, status.state))
      .add("recent_cores", process.recent_cores())
      .add("thread_count", status.threads)
      .add("resident_bytes", status.resident_bytes);
  if (finding != nullptr) finding->add_to(json, written);
}

JsonObject json_of_worker(const Child& child, const Examination* examination, FrameNumbers& written,
                          Time now) {
  const rpc::StartWorker& order = child.order();
  const PhaseOfWorker phase = phase_of(child);
  JsonObject json;
  json.add("id", order.worker)
      .add("origin", order.origin)
      .add("mesh", order.mesh)
      .add("rank", order.rank)
      .add("pid", child.process() != nullptr ? child.process()->pid() : child.pid())
      .add("phase", phase.name)
      .add("seconds", seconds(now - phase.since))
      .add("detail", phase.detail);
  if (const auto& ending = child.ending()) {
    add_call(json, ending->activity, ending->time);
    ending->stacks.add_to(json.add("waiting_for", ending->waiting_for), &written);
    ending->account.add_to(json);
  } else if (const TrackedProcess* process = child.process()) {
    add_call(json, process->board().activity.load(), now);
    add_process(json, *process, examination ? examination->finding(order.worker) : nullptr, &written);
    process->account(now).add_to(json);
  }
  return json;
}

}  // namespace

PhaseOfWorker phase_of(const Child& child) {
  if (const auto& ending = child.ending())
    return {ending->fault ? "dead" : "stopped", ending->time, ending->detail};
  if (child.process() == nullptr && child.setup() != nullptr && !child.setup()->is_ready())
    return {"preparing", child.since(), child.preparation()};
  if (child.process() == nullptr) return {"waiting", child.since(), child.order().precondition.reason};
  const recorder::Board& board = child.process()->board();
  const recorder::Activity activity = board.activity.load();
  std::string call = rpc::call_title(activity.call.method(), activity.call.id);
  if (activity.open_calls > 1) call += concat(", and ", activity.open_calls - 1, " more");
  if (board.at_breakpoint.load()) call += ", at a breakpoint";
  switch (activity.phase) {
    case Phase::kWaiting:
      return {"waiting", activity.since, "for its constructor's arguments"};
    case Phase::kImporting:
      return {"importing", activity.since, "its class and arguments"};
    case Phase::kConstructing:
      return {"constructing", activity.since, call};
    case Phase::kIdle:
      return {"idle", activity.since, "after " + call};
    case Phase::kRunning:
      return {"running", activity.since, call};
    case Phase::kShuttingDown:
      return {"running", activity.since, "__shoal_shutdown__()"};
    case Phase::kExiting:
      return {"running", activity.since, "its exit"};
    default:
      return {"preparing", child.since(), "starting its interpreter"};
  }
}

std::vector<JsonObject> json_of_workers(const WorkerTable& table, const Examination* examination, Time now) {
  FrameNumbers written;
  auto workers = transformed(
      table.ended(), [&](const Child& child) { return json_of_worker(child, nullptr, written, now); });
  for (const auto& [worker, child] : table.present())
    workers.push_back(json_of_worker(child, examination, written, now));
  return workers;
}

std::string snapshot(HostSupervisor& host, const RemoteAgents& remotes, const ServingRecord& serving,
                     Time now, const std::optional<CallSurveys>& calls, const Examination* examination) {
  const TrackedProcess& driver = host.driver();
  JsonObject of_driver;
  of_driver.add("id", rpc::kDriver).add("pid", driver.pid());
  if (!host.ending())
    add_process(of_driver, driver, examination ? examination->finding(rpc::kDriver) : nullptr);
  driver.account(now).add_to(of_driver);

  JsonObject json;
  json.add("format", 1)
      .add("time", std::chrono::duration<double>(std::chrono::system_clock::now().time_since_epoch()).count())
      .add("monotonic_ns", now.time_since_epoch().count())
      .add("ending", host.ending())
      .add("driver", of_driver)
      .add("workers", json_of_workers(host.workers(), examination, now))
      .add("hosts", remotes.json(examination != nullptr, now));
  if (examination != nullptr) json.add("examined_seconds", seconds(now - examination->began()));
  if (calls)
    json.add("calls", transformed(*calls, [now](const auto& call) { return json_of_call(call, now); }));
  serving.add_to(json, now);
  return json.text();
}

}  // namespace shoal::agent
