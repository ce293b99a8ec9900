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
  std::vector<Event> events = recorder_.read_new();
  // An end says all that its beginning did. Most come straight after it.
  const auto is_beginning_of = [](const Event& first, const Event& next) {
    return first.outcome == Outcome::kOpen && next.id == first.id && next.topic.kind == first.topic.kind;
  };
  std::size_t kept = 0;
  for (const Event& event : events) {
    if (kept > 0 && is_beginning_of(events[kept - 1], event)) --kept;
    events[kept++] = event;
  }
  file_.append(bytes_of(events.data(), kept));
}

}  // namespace shoal::recorder
