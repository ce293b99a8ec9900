#include "shoal/base/text.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>

namespace shoal {
namespace {

bool is_within(std::string_view bytes, std::size_t index, unsigned low, unsigned high) {
  if (index >= bytes.size()) return false;
  const auto byte = static_cast<unsigned char>(bytes[index]);
  return low <= byte && byte <= high;
}

// Of a terminal's control sequence at the start: ESC [, parameters, and a final letter. Zero if there is
// none.
std::size_t sequence_length(std::string_view bytes) {
  if (!bytes.starts_with("\x1b[")) return 0;
  std::size_t length = 2;
  while (is_within(bytes, length, 0x20, 0x3f)) ++length;
  return is_within(bytes, length, 0x40, 0x7e) ? length + 1 : 0;
}

// Of the character at the start. Zero if it is a control character or no valid UTF-8.
std::size_t character_length(std::string_view bytes) {
  struct Form {
    unsigned first_low, first_high, second_low, second_high;
    std::size_t length;
  };
  // Unicode's table of well-formed sequences, less U+0080 to U+009F.
  constexpr std::array<Form, 9> kForms{{{0xc2, 0xc2, 0xa0, 0xbf, 2},
                                        {0xc3, 0xdf, 0x80, 0xbf, 2},
                                        {0xe0, 0xe0, 0xa0, 0xbf, 3},
                                        {0xe1, 0xec, 0x80, 0xbf, 3},
                                        {0xed, 0xed, 0x80, 0x9f, 3},
                                        {0xee, 0xef, 0x80, 0xbf, 3},
                                        {0xf0, 0xf0, 0x90, 0xbf, 4},
                                        {0xf1, 0xf3, 0x80, 0xbf, 4},
                                        {0xf4, 0xf4, 0x80, 0x8f, 4}}};
  // U+202A to U+202E and U+2066 to U+2069 reorder the text that follows them.
  if ((bytes.starts_with("\xe2\x80") && is_within(bytes, 2, 0xaa, 0xae)) ||
      (bytes.starts_with("\xe2\x81") && is_within(bytes, 2, 0xa6, 0xa9)))
    return 0;
  if (is_within(bytes, 0, ' ', '~') || bytes[0] == '\t' || bytes[0] == '\n') return 1;
  for (const Form& form : kForms) {
    if (!is_within(bytes, 0, form.first_low, form.first_high)) continue;
    bool whole = is_within(bytes, 1, form.second_low, form.second_high);
    for (std::size_t index = 2; index < form.length; ++index)
      whole = whole && is_within(bytes, index, 0x80, 0xbf);
    return whole ? form.length : 0;
  }
  return 0;
}

}  // namespace

std::string printable(std::string_view bytes) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  text.reserve(bytes.size());
  while (!bytes.empty()) {
    std::size_t length = character_length(bytes);
    text += bytes.substr(0, length);
    if (length == 0) length = sequence_length(bytes);
    if (length == 0) {
      const auto byte = static_cast<unsigned char>(bytes[length++]);
      text += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    }
    bytes.remove_prefix(length);
  }
  return text;
}

std::string time_span(Duration span) {
  const long seconds = whole_seconds(span);
  if (seconds >= 3600) return concat(seconds / 3600, " h ", seconds % 3600 / 60, " min");
  if (seconds >= 120) return concat(seconds / 60, " min ", seconds % 60, " s");
  if (seconds >= 10) return concat(seconds, " s");
  const long hundredths = std::max(0L, std::chrono::round<std::chrono::milliseconds>(span).count() / 10);
  std::string text = concat(hundredths / 100, ".", hundredths / 10 % 10, hundredths % 10);
  while (text.back() == '0') text.pop_back();
  if (text.back() == '.') text.pop_back();
  return text + " s";
}

std::string byte_size(std::uint64_t bytes) {
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB"};
  if (bytes < 1024) return concat(bytes, " B");
  std::size_t unit = 0;
  std::uint64_t scale = 1024;
  for (; unit + 1 < kUnits.size() && bytes / scale >= 1024; ++unit) scale *= 1024;
  return concat(bytes / scale, ".", bytes % scale * 10 / scale, " ", kUnits.at(unit));
}

std::string rank_list(const std::vector<std::uint32_t>& ranks) {
  constexpr std::size_t kMostRanges = 8;
  std::string text;
  for (std::size_t first = 0, ranges = 0; first < ranks.size(); ++ranges) {
    if (ranges == kMostRanges) return concat(text, " and ", ranks.size() - first, " more");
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
