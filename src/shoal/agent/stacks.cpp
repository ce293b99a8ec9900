#include "shoal/agent/stacks.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>

#include "shoal/base/ranges.h"
#include "shoal/base/text.h"
#include "shoal/recorder/signals.h"

namespace shoal::agent {
namespace {

using Owner = StackFrame::Owner;
constexpr auto kNowhere = std::string_view::npos;

// Where the path goes on after the folder of installed packages, or the standard library's.
std::size_t after_library_folder(std::string_view file) {
  for (const std::string_view folder :
       {"/site-packages/", "/dist-packages/", "/lib/python3", "/lib64/python3"}) {
    if (const std::size_t start = file.rfind(folder); start != kNowhere)
      return file.find('/', start + folder.size() - 1) + 1;
  }
  return kNowhere;
}

Owner owner_of(std::string_view file, std::string_view package) {
  const bool is_shoals =
      file.starts_with(concat(package, "/_")) || file.starts_with(concat(package, "/weights/"));
  if (is_shoals || file.starts_with("<frozen importlib")) return Owner::kShoal;
  return file.starts_with("<frozen ") || after_library_folder(file) != kNowhere ? Owner::kLibrary
                                                                                : Owner::kUser;
}

// From:   File "rewards.py", line 57 in check
std::optional<StackFrame> frame_in(std::string_view line, std::string_view package) {
  constexpr std::string_view kFile = "  File \"";
  constexpr std::string_view kLine = "\", line ";
  constexpr std::string_view kFunction = " in ";
  const std::size_t file_end = line.rfind(kLine);
  const std::size_t line_end = line.find(kFunction, file_end);
  if (!line.starts_with(kFile) || line_end == kNowhere || file_end < kFile.size()) return std::nullopt;
  StackFrame frame{.file = std::string(line.substr(kFile.size(), file_end - kFile.size())),
                   .function = std::string(line.substr(line_end + kFunction.size()))};
  std::from_chars(&line[file_end + kLine.size()], &line[line_end], frame.line);
  frame.owner = owner_of(frame.file, package);
  return frame;
}

JsonObject json_of_frame(const StackFrame& frame) {
  constexpr std::array kOwners{"user", "library", "shoal"};
  return JsonObject()
      .add("file", frame.file)
      .add("line", frame.line)
      .add("function", frame.function)
      .add("place", frame.place())
      .add("owner", kOwners.at(static_cast<std::size_t>(frame.owner)));
}

}  // namespace

std::string StackFrame::place() const {
  std::error_code ignored;
  static const std::string here = std::filesystem::current_path(ignored).string() + "/";
  std::size_t start = after_library_folder(file);
  if (start == kNowhere) start = here.size() > 2 && file.starts_with(here) ? here.size() : 0;
  return concat(file.substr(start), ":", line, " in ", function);
}

bool StackDump::runs_a_loop() const {
  return !threads.empty() && !threads.front().empty() &&
         threads.front().front().file.ends_with("/selectors.py");
}

std::string StackDump::last_line(std::string_view method) const {
  if (threads.empty()) return "";
  const auto task = std::ranges::find_if(tasks, [method](const Stack& any) {
    return std::ranges::count(any, method, &StackFrame::function) > 0;
  });
  const Stack& stack = runs_a_loop() && task != tasks.end() ? *task : threads.front();
  const auto users = std::ranges::find(stack, Owner::kUser, &StackFrame::owner);
  const auto innermost =
      std::ranges::find_if(stack, [](const auto& frame) { return frame.owner != Owner::kShoal; });
  if (innermost == stack.end()) return "";
  if (users == stack.end() || users == innermost) return innermost->place();
  return concat(users->place(), ", inside ", innermost->place());
}

void StackDump::add_to(JsonObject& json, FrameNumbers* written) const {
  const auto full_or_number = [written](const StackFrame& frame) -> std::variant<JsonObject, std::size_t> {
    if (written == nullptr) return json_of_frame(frame);
    const auto [entry, is_new] = written->try_emplace(frame, written->size());
    if (is_new) return json_of_frame(frame);
    return entry->second;
  };
  const auto frames = [&](const Stack& stack) { return transformed(stack, full_or_number); };
  json.add("threads", transformed(threads, frames));
  json.add("tasks", transformed(tasks, frames));
}

StackDump parse_stacks(std::string_view text, std::string_view package) {
  StackDump dump;
  if (const std::size_t crash = text.rfind("Fatal Python error: "); crash != kNowhere) {
    dump.crashed = true;
    text.remove_prefix(crash);
  }
  Stack* stack = nullptr;
  std::optional<std::size_t> current;
  for (std::size_t end = text.find('\n'); end != kNowhere;
       text.remove_prefix(end + 1), end = text.find('\n')) {
    const std::string_view line = text.substr(0, end);
    if (line.ends_with("(most recent call first):")) {
      if (line.starts_with("Current thread")) current = dump.threads.size();
      stack = &(line.starts_with("Task") ? dump.tasks : dump.threads).emplace_back();
    } else if (auto frame = frame_in(line, package); frame && stack != nullptr) {
      stack->push_back(std::move(*frame));
    } else if (line == recorder::kHoldsGil || line == recorder::kLacksGil) {
      dump.holds_gil = line == recorder::kHoldsGil;
    } else if (line == recorder::kRunsPython) {
      dump.runs_python = true;
    }
  }
  // The main thread is listed last.
  if (!dump.threads.empty())
    std::swap(dump.threads.front(), dump.threads[current.value_or(dump.threads.size() - 1)]);
  return dump;
}

}  // namespace shoal::agent
