// What a process is doing now. It lies beside the recorder's ring, so the agent can read it at any moment,
// whatever state the process is in, and after its death.
#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

#include "shoal/base/clock.h"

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

// A value in shared memory with one writer, who never waits. There are two copies, so that a writer that is
// stopped or killed half way leaves a whole one.
template <class T>
class Published {
 public:
  void store(const T& value) {
    const std::uint64_t next = version_.load(std::memory_order_relaxed) + 1;
    const auto words = std::bit_cast<std::array<std::uint64_t, kWords>>(value);
    for (std::size_t word = 0; word < kWords; ++word)
      copies_[next % 2][word].store(words[word], std::memory_order_release);
    version_.store(next, std::memory_order_release);
  }

  [[nodiscard]] T load() const {
    std::array<std::uint64_t, kWords> words{};
    for (std::uint64_t before = version() + 1; before != version();) {
      before = version();
      for (std::size_t word = 0; word < kWords; ++word)
        words[word] = copies_[before % 2][word].load(std::memory_order_acquire);
    }
    return std::bit_cast<T>(words);
  }

  [[nodiscard]] std::uint64_t version() const { return version_.load(std::memory_order_acquire); }

 private:
  static constexpr std::size_t kWords = sizeof(T) / sizeof(std::uint64_t);

  std::atomic<std::uint64_t> version_;
  std::array<std::array<std::atomic<std::uint64_t>, kWords>, 2> copies_;
};

// All zeros is its initial state.
struct Board {
  Published<Activity> activity;
  Published<Deadline> deadline;
  std::atomic<std::uint64_t> waiting_for;  // the call that the main thread is blocked on
  std::atomic<std::int32_t> sigterm_from;  // the sender's pid, or -1 if it has none here
  std::atomic<bool> at_breakpoint;
  std::atomic<bool> has_shutdown_hook;
};

}  // namespace shoal::recorder
