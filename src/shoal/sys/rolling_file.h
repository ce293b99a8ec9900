#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace shoal::sys {

// A file that is only appended to. When full it becomes "<path>.old", replacing the one before.
class RollingFile {
 public:
  // An append, or with no bytes, a removal.
  struct Change {
    std::string path{};
    std::uint64_t limit = 0;
    std::string header{};
    std::string bytes{};
  };

  // From now on this process's changes go there, and not to the disk.
  static void divert(std::function<void(const Change&)> elsewhere);

  // Every new file starts with `header`.
  RollingFile(std::string path, std::size_t limit, std::string header)
      : path_(std::move(path)), limit_(limit), header_(std::move(header)) {}

  // Trouble with the disk is reported, once for the process, and loses these bytes but never the run.
  // `tail` comes after them only until the next append.
  void append(std::string_view bytes, std::string_view tail = {});
  static void remove(const std::string& path);

 private:
  std::string path_;
  std::size_t limit_;
  std::string header_;
  std::size_t size_ = 0;
  bool is_torn_ = false;  // a tail, or a part of a failed append, may lie past size_
};

// Readers see the old text or the new, never a part. Trouble is reported as above.
void replace_file(const std::string& path, std::string_view text);

}  // namespace shoal::sys
