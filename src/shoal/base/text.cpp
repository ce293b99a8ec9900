#include "shoal/base/text.h"

#include <unistd.h>

#include <array>
#include <cerrno>

namespace shoal {

std::string byte_size(std::uint64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return concat(bytes, " B");
  std::size_t unit = 0;
  std::uint64_t scale = 1024;
  for (; unit + 1 < kUnits.size() && bytes / scale >= 1024; ++unit) scale *= 1024;
  return concat(bytes / scale, ".", bytes % scale * 10 / scale, " ", kUnits.at(unit));
}

std::string rank_list(const std::vector<std::uint32_t>& ranks) {
  std::string text;
  for (std::size_t first = 0; first < ranks.size();) {
    std::size_t last = first;
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    text += concat(text.empty() ? "" : ",", ranks[first]);
    if (last > first) text += concat("-", ranks[last]);
    first = last + 1;
  }
  return text;
}

void log(std::string_view line) {
  const std::string whole = concat("shoal: ", line, "\n");
  for (std::string_view left = whole; !left.empty();) {
    const ssize_t written = ::write(STDERR_FILENO, left.data(), left.size());
    if (written < 0 && errno != EINTR) return;
    if (written > 0) left.remove_prefix(static_cast<std::size_t>(written));
  }
}

}  // namespace shoal
