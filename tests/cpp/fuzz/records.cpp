// Parsers that get all of their bytes at once.
#include <algorithm>

#include "shoal/agent/stacks.h"
#include "shoal/base/error.h"
#include "shoal/memory/delta.h"
#include "shoal/memory/payload.h"
#include "targets.h"

namespace shoal::fuzz {
namespace {

// With no room to spare, so that a sanitizer sees any step past the end.
std::vector<std::byte> copy_of(std::string_view input) {
  const auto bytes = std::as_bytes(std::span(input));
  return {bytes.begin(), bytes.end()};
}

void parse_payload(std::string_view input) {
  std::vector<std::byte> bytes = copy_of(input);
  memory::Payload payload = memory::parse_payload(bytes);
  payload.arrays.insert(payload.arrays.begin(), payload.head);
  const std::byte* end = bytes.data() + memory::table_bytes(bytes);
  for (const std::span<std::byte> part : payload.arrays) {
    invariant(part.data() >= end, "parts follow the table and each other");
    end = part.data() + part.size();
  }
  invariant(end <= bytes.data() + bytes.size(), "parts are inside the payload");
}

// The first byte picks the size of an item.
void apply_delta(std::string_view input) {
  if (input.empty()) return;
  std::vector<std::byte> array(256);
  memory::apply_delta(array, copy_of(input.substr(1)), 1U << (static_cast<unsigned char>(input[0]) % 4U));
}

void parse_stacks(std::string_view input) {
  const agent::StackDump dump = agent::parse_stacks(input, "/shoal");
  JsonObject json;
  dump.add_to(json);
  const std::string text = json.add("last", dump.last_line("step")).text();
  invariant(printable(text) == text && text.find('\n') == std::string::npos, "a record is one line of UTF-8");
}

constexpr const char* kStacks = R"(Thread 0x1 (most recent call first):
  File "/shoal/_worker/serve.py", line 3 in serve
Current thread 0x2 (most recent call first):
  File "/usr/lib/python3.11/selectors.py", line 468 in select
  File "<frozen runpy>", line 88 in _run_code
Lacks the GIL
Task (most recent call first):
  File "/venv/site-packages/torch/nn.py", line 1 in forward
  File "rewards.py", line 57 in step
Runs Python
)";

}  // namespace

Target payload() {
  std::string with_arrays = raw(0UL, 3UL, 5UL, 0UL, 10UL);
  with_arrays.resize(138, 'x');
  return {"payload", parse_payload, {"a head alone", with_arrays}};
}

Target delta() {
  return {"delta", apply_delta, {raw('\2', std::uint16_t{3}, 1.5F, std::uint16_t{59}, 2.5F)}};
}

Target stacks() {
  return {"stacks", parse_stacks, {kStacks, concat("Fatal Python error: Segmentation fault\n\n", kStacks)}};
}

}  // namespace shoal::fuzz
