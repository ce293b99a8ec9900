#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shoal/base/clock.h"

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

// "0.25 s", "42 s", "5 min 3 s", "2 h 10 min".
std::string time_span(Duration span);

// Text that is safe on a terminal, and valid UTF-8. Colour and cursor sequences are dropped; other control
// characters, but for tab and newline, and invalid bytes become \xNN.
std::string printable(std::string_view bytes);

// "0-3,7" for ascending ranks.
std::string rank_list(const std::vector<std::uint32_t>& ranks);

// Writes "shoal: <line>" to stderr in one piece, so that processes do not interleave.
void log(std::string_view line);

}  // namespace shoal
