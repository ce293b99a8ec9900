#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace shoal {

// Joins strings and numbers. g++ 12 has no <format>.
template <class... Parts>
std::string concat(const Parts&... parts) {
  std::string text;
  const auto append = [&text]<class Part>(const Part& part) {
    if constexpr (std::is_arithmetic_v<Part>) {
      text += std::to_string(part);
    } else {
      text += part;
    }
  };
  (append(parts), ...);
  return text;
}

// "512 B", "1.5 GiB".
std::string byte_size(std::uint64_t bytes);

// "0-3,7" for ascending ranks.
std::string rank_list(const std::vector<std::uint32_t>& ranks);

// Writes "shoal: <line>" to stderr in one piece, so that processes do not interleave.
void log(std::string_view line);

}  // namespace shoal
