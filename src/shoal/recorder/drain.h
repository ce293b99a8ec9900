#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "shoal/recorder/recorder.h"
#include "shoal/sys/rolling_file.h"

namespace shoal::recorder {

// A record file is this header and then Events.
struct FileHeader {
  std::array<char, 8> magic{'S', 'H', 'O', 'A', 'L', 'R', 'E', 'C'};
  std::uint32_t version = 2;
  std::uint32_t event_bytes = sizeof(Event);
};

// Copies a recorder's events to a file.
class Drain {
 public:
  Drain(const sys::Fd& memory, std::string path, std::size_t file_limit = limits::kRecordFileBytes);

  void run();
  [[nodiscard]] const Recorder& recorder() const { return recorder_; }

 private:
  Recorder recorder_;
  sys::RollingFile file_;
};

}  // namespace shoal::recorder
