// The agent's examinations and causes of death, for processes that have no agent.
#include <fcntl.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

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
  if (stack_file) {
    sys::Fd file(sys::check(::fcntl(*stack_file, F_DUPFD_CLOEXEC, 0), "keep a file"));
    examine(agent::StackSource(pid, std::move(file), package), json);
  }
  return json.text();
}

struct DeathReporter {
  DeathReporter(pid_t ancestor, std::string folder) : oom(ancestor), package(std::move(folder)) {}

  agent::OomWatch oom;
  std::string package;
};

Time before(Time now, double seconds) {
  return now - std::chrono::duration_cast<Duration>(std::chrono::duration<double>(seconds));
}

std::string death_cause(DeathReporter& reporter, pid_t pid, int signal, int code, std::uint64_t peak_bytes,
                        const std::string& method, std::uint64_t call, std::uint32_t open_calls,
                        double seconds, const std::vector<std::string>& errors, double quiet_seconds,
                        const std::string& crash, const std::string& shortage, const std::string& how) {
  const Time now = Clock::now();
  const Phase without_calls = method.empty() ? Phase::kPreparing : Phase::kIdle;
  agent::DeathFacts facts{.pid = pid,
                          .signal = signal,
                          .code = code,
                          .activity = {.since = before(now, seconds),
                                       .call = recorder::CallNote::of(call, method),
                                       .open_calls = open_calls,
                                       .phase = open_calls > 0 ? Phase::kRunning : without_calls},
                          .time = now,
                          .last_line = agent::parse_stacks(crash, reporter.package).last_line(method),
                          .errors = {errors.begin(), errors.end()},
                          .last_error_time = before(now, quiet_seconds),
                          .shortage = shortage,
                          .peak_bytes = peak_bytes,
                          .how = how};
  if (signal == SIGKILL) facts.out_of_memory = reporter.oom.claim(now);
  return agent::death_cause(facts);
}

}  // namespace

void bind_diagnosis(nb::module_& module) {
  module.def("describe_process", &describe_process, nb::arg(), nb::arg().none(), nb::arg(),
             nb::call_guard<nb::gil_scoped_release>());
  nb::class_<DeathReporter>(module, "DeathReporter")
      .def(nb::init<pid_t, std::string>())
      .def("look", [](DeathReporter& reporter) { reporter.oom.look(Clock::now()); })
      .def("death_cause", &death_cause, nb::kw_only(), nb::arg("pid"), nb::arg("signal"), nb::arg("code"),
           nb::arg("peak_bytes"), nb::arg("method"), nb::arg("call"), nb::arg("open_calls"),
           nb::arg("seconds"), nb::arg("errors"), nb::arg("quiet_seconds"), nb::arg("crash"),
           nb::arg("shortage"), nb::arg("how"));
}

}  // namespace shoal::bindings
