#include "shoal/recorder/drain.h"

namespace shoal::recorder {
namespace {

template <class T>
std::string bytes_of(const T* values, std::size_t count) {
  return {reinterpret_cast<const char*>(values), count * sizeof(T)};
}

constexpr FileHeader kHeader;

}  // namespace

Drain::Drain(const sys::Fd& memory, std::string path, std::size_t file_limit)
    : recorder_(memory), file_(std::move(path), file_limit, bytes_of(&kHeader, 1)) {}

void Drain::run() {
  const std::vector<Event> events = recorder_.read_new();
  file_.append(bytes_of(events.data(), events.size()));
}

}  // namespace shoal::recorder
