#pragma once

#include <array>
#include <cstdint>
#include <string>

#include "shoal/recorder/recorder.h"

namespace shoal::recorder {

// A record file is this header and then Events.
struct FileHeader {
  std::array<char, 8> magic{'S', 'H', 'O', 'A', 'L', 'R', 'E', 'C'};
  std::uint32_t version = 1;
  std::uint32_t event_bytes = sizeof(Event);
};

// Copies a recorder's events to a file. A full file becomes "<path>.old", replacing the one before.
class Drain {
 public:
  Drain(const sys::Fd& memory, std::string path, std::size_t file_limit = limits::kRecordFileBytes);

  // Trouble with the disk is reported once and ends the draining, never the run.
  void run();

 private:
  void append(const std::vector<Event>& events);

  Recorder recorder_;
  std::string path_;
  std::size_t file_limit_;
  std::size_t file_bytes_ = 0;
  bool broken_ = false;
};

}  // namespace shoal::recorder
