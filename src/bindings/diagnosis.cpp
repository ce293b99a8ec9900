// The agent's examinations and causes of death, for processes that have no agent.

#include <csignal>
#include <thread>

#include "bindings/bindings.h"
#include "shoal/agent/death_cause.h"
#include "shoal/agent/examination.h"

namespace shoal::bindings {
namespace {

using recorder::Phase;

void examine(const agent::StackSource& process, JsonObject& json) {
  const agent::StackSources processes{{rpc::kDriver, &process}};
  agent::Examination examination(processes, Clock::now());
  examination.set_calls({});
  for (Time next = Clock::now(); next != kNever; next = examination.advance(processes, Clock::now()))
    std::this_thread::sleep_until(next);
  examination.finding(rpc::kDriver)->add_to(json);
}

std::string describe_process(pid_t pid, std::optional<int> stack_file, const std::string& package) {
  const auto status = sys::status_of(pid);
  JsonObject json;
  json.add("pid", pid)
      .add("process_state", std::string(1, status.state))
      .add("thread_count", status.threads)
      .add("resident_bytes", status.resident_bytes);
  if (stack_file) examine(agent::StackSource(pid, sys::duplicate(*stack_file), package), json);
  return json.text();
}

struct DeathReporter {
  DeathReporter(pid_t ancestor, std::string folder) : oom(ancestor), package(std::move(folder)) {}

  agent::OomWatch oom;
  std::string package;
};

std::string death_cause(DeathReporter& reporter, pid_t pid, int signal, int code, std::uint64_t peak_bytes,
                        const std::string& method, std::uint64_t call, std::uint32_t open_calls,
                        double seconds, const std::vector<std::string>& errors, double quiet_seconds,
                        const std::string& crash, const std::string& shortage, const std::string& how) {
  const Time now = Clock::now();
  const Phase without_calls = method.empty() ? Phase::kPreparing : Phase::kIdle;
  agent::DeathFacts facts{.pid = pid,
                          .signal = signal,
                          .code = code,
                          .activity = {.since = now - duration_of(seconds),
                                       .call = recorder::CallNote::of(call, method),
                                       .open_calls = open_calls,
                                       .phase = open_calls > 0 ? Phase::kRunning : without_calls},
                          .time = now,
                          .last_line = agent::parse_stacks(crash, reporter.package).last_line(method),
                          .errors = {errors.begin(), errors.end()},
                          .last_error_time = now - duration_of(quiet_seconds),
                          .shortage = shortage,
                          .peak_bytes = peak_bytes,
                          .how = how};
  if (signal == SIGKILL) facts.out_of_memory = reporter.oom.claim(now);
  return agent::death_cause(facts);
}

}  // namespace

void bind_diagnosis(nb::module_& module) {
  module.def(
      "describe_process", &describe_process, "pid"_a, "stack_file"_a.none(), "package"_a,
      nb::call_guard<nb::gil_scoped_release>(),
      "As JSON, with the keys of state.json. With its stack file it is examined, which takes a moment.");
  nb::class_<DeathReporter>(module, "DeathReporter")
      .def(nb::init<pid_t, std::string>(), "ancestor"_a, "package"_a)
      .def("look", [](DeathReporter& reporter) { reporter.oom.look(Clock::now()); })
      .def("death_cause", &death_cause, nb::kw_only(), "pid"_a, "signal"_a, "code"_a, "peak_bytes"_a,
           "method"_a, "call"_a, "open_calls"_a, "seconds"_a, "errors"_a, "quiet_seconds"_a, "crash"_a,
           "shortage"_a, "how"_a,
           "`seconds` is the time in or since that call, and `crash` what faulthandler wrote.");
}

}  // namespace shoal::bindings
