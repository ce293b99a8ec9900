// Reads the stacks that a Python process wrote, on request or as it crashed. See recorder/signals.h.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "shoal/base/json.h"

namespace shoal::agent {

struct StackFrame {
  enum class Owner : std::uint8_t { kUser, kLibrary, kShoal };

  std::string file;
  std::uint32_t line = 0;
  std::string function;
  Owner owner = Owner::kUser;

  // "rewards.py:57 in check", without the working directory or the library's folder.
  [[nodiscard]] std::string place() const;
  auto operator<=>(const StackFrame&) const = default;
};

// The innermost frame comes first.
using Stack = std::vector<StackFrame>;

// Ranks' stacks are mostly alike. So in one list of workers a frame is written in full only once, and from
// then on as the number of frames that were written in full before it.
using FrameNumbers = std::map<StackFrame, std::size_t>;

struct StackDump {
  std::vector<Stack> threads{};  // first the one that crashed, or else the main one
  std::vector<Stack> tasks{};
  bool crashed = false;
  std::optional<bool> holds_gil{};  // known once a requested dump is whole
  bool runs_python = false;

  // Whether the first thread is an event loop that waits for something to do.
  [[nodiscard]] bool runs_a_loop() const;
  // The user's innermost line on the first thread, or in its loop's task for `method`, and the library
  // function that it was in. May be empty.
  [[nodiscard]] std::string last_line(std::string_view method = "") const;
  // Without `written`, every frame is in full.
  void add_to(JsonObject& json, FrameNumbers* written = nullptr) const;
};

// `package` is the folder of Shoal's Python files. Of text with a crash in it, only the crash is read.
StackDump parse_stacks(std::string_view text, std::string_view package);

}  // namespace shoal::agent
