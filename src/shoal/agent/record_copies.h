#pragma once

#include <map>
#include <string>

#include "shoal/agent/tree_messages.h"
#include "shoal/sys/rolling_file.h"

namespace shoal::agent {

// The files in the run's folder that other hosts' records go to. None is kept open.
class RecordCopies {
 public:
  explicit RecordCopies(std::string folder) : folder_(std::move(folder)) {}

  void take(const RecordPiece& piece) {
    const std::string path = path_of(piece.name);
    files_.try_emplace(path, path, piece.limit, piece.header).first->second.append(piece.bytes, piece.tail);
  }
  void take(const RecordRemoved& removed) {
    files_.erase(path_of(removed.name));
    sys::RollingFile::remove(path_of(removed.name));
  }

 private:
  [[nodiscard]] std::string path_of(const std::string& name) const {
    return folder_ + "/" + name.substr(name.rfind('/') + 1);
  }

  std::string folder_;
  std::map<std::string, sys::RollingFile> files_;
};

}  // namespace shoal::agent
