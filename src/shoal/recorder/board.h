// What a process is doing now. It lies beside the recorder's ring, so the agent can read it at any moment,
// whatever state the process is in, and after its death.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "shoal/base/clock.h"
#include "shoal/base/published.h"

namespace shoal::recorder {

enum class Phase : std::uint8_t {
  kPreparing,  // it has not reached Shoal's code yet
  kWaiting,    // for its constructor's arguments
  kImporting,
  kConstructing,
  kIdle,
  kRunning,
  kShuttingDown,  // in the actor's hook
  kExiting,
};

struct CallNote {
  std::uint64_t id = 0;
  std::array<char, 64> name{};  // cut to fit, padded with zeros

  static CallNote of(std::uint64_t id, std::string_view method) {
    CallNote note{.id = id};
    method.copy(note.name.data(), note.name.size());
    return note;
  }
  [[nodiscard]] std::string_view method() const { return {name.data(), ::strnlen(name.data(), name.size())}; }
};

struct Activity {
  Time since{};
  CallNote call{};  // the running one, or else the last
  std::uint32_t open_calls = 0;
  Phase phase = Phase::kPreparing;
  std::array<char, 3> padding{};
};

// The earliest of the open calls' deadlines. None if the call's id is zero.
struct Deadline {
  Time due{};
  Duration allowed{};
  CallNote call{};
};

// Of the main thread, for results.
struct Waits {
  Duration past{};
  Time since{};  // zero unless it waits now
};

// All zeros is its initial state.
struct Board {
  Published<Activity> activity;
  Published<Deadline> deadline;
  Published<Waits> waits;
  std::atomic<Duration> clock_offset;      // from this host's clock to the run's; the agent keeps it right
  std::atomic<std::uint64_t> waiting_for;  // the call that the main thread is blocked on
  std::atomic<std::int32_t> sigterm_from;  // the sender's pid, or -1 if it has none here
  std::atomic<std::int32_t> pid;           // a worker's own, which under a wrapper its agent cannot know
  std::atomic<bool> at_breakpoint;
  std::atomic<bool> has_shutdown_hook;
  std::atomic<bool> hook_has_raised;
  std::atomic<bool> lacks_arguments;  // the next call's are on their way from another host
  std::atomic<bool> fetches_inputs;   // so are the running call's inputs
};

}  // namespace shoal::recorder
