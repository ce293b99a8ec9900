// Each target gives any bytes to one parser. An Error is a refusal. A crash, a hang, another exception or a
// broken invariant() is a finding.
#pragma once

#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace shoal::fuzz {

struct Target {
  std::string name;
  void (*run)(std::string_view input);
  std::vector<std::string> seeds;  // inputs that it accepts
};

Target memory_link();
Target tree_link();
Target parcels();
Target messages();
Target packets();
Target bulk();
Target push_receiver();
Target push_sender();
Target payload();
Target delta();
Target stacks();

inline std::vector<Target> all_targets() {
  return {memory_link(),   tree_link(),   parcels(), messages(), packets(), bulk(),
          push_receiver(), push_sender(), payload(), delta(),    stacks()};
}

template <class... Values>
  requires(std::is_trivially_copyable_v<Values> && ...)
std::string raw(const Values&... values) {
  std::string bytes;
  (bytes.append(reinterpret_cast<const char*>(&values), sizeof values), ...);
  return bytes;
}

}  // namespace shoal::fuzz
