#pragma once

#include <gtest/gtest.h>
#include <poll.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <random>
#include <string>
#include <string_view>

#include "blobs.h"
#include "shoal/base/clock.h"
#include "shoal/base/error.h"
#include "shoal/sys/fd.h"

namespace shoal::test {

// A deadline that only a hang reaches.
inline Time patience() { return Clock::now() + std::chrono::minutes(2); }

// The same numbers for the same seed, with any standard library.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  // Both ends are included.
  std::size_t between(std::size_t low, std::size_t high) { return low + (engine_() % (high - low + 1)); }
  bool one_in(std::size_t cases) { return engine_() % cases == 0; }

  std::string bytes(std::size_t size) {
    std::string text(size, '\0');
    for (char& byte : text) byte = static_cast<char>(engine_());
    return text;
  }

 private:
  std::mt19937_64 engine_;
};

// Stops at the first seed that fails, and names it.
template <class Property>
void for_seeds(std::uint64_t count, const Property& property) {
  for (std::uint64_t seed = 0; seed < count && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Random random(seed);
    property(random);
  }
}

inline testing::AssertionResult has(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << text << "\" lacks \"" << part << '"';
}

template <class Expected = Error, class Action>
std::string error_of(const Action& action) {
  try {
    action();
  } catch (const Expected& error) {
    return error.what();
  }
  return "(nothing was thrown)";
}

template <class Action>
std::string stderr_of(const Action& action) {
  testing::internal::CaptureStderr();
  action();
  return testing::internal::GetCapturedStderr();
}

inline bool is_raised(const sys::Event& event) {
  pollfd watched{.fd = event.fd().get(), .events = POLLIN, .revents = 0};
  return ::poll(&watched, 1, 0) == 1;
}

class TempFolder {
 public:
  TempFolder() : path_(testing::TempDir() + "shoal-test-XXXXXX") {
    if (::mkdtemp(path_.data()) == nullptr) sys::throw_errno("make a folder");
  }
  TempFolder(const TempFolder&) = delete;
  TempFolder& operator=(const TempFolder&) = delete;
  ~TempFolder() { std::filesystem::remove_all(path_); }

  [[nodiscard]] const std::string& path() const { return path_; }
  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

  void write(const std::string& name, const std::string& text) const {
    const std::filesystem::path file = *this / name;
    std::filesystem::create_directories(file.parent_path());
    std::ofstream(file) << text;
  }

 private:
  std::string path_;
};

}  // namespace shoal::test
