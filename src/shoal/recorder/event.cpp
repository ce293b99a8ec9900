#include "shoal/recorder/event.h"

namespace shoal::recorder {

void Total::add(const Event& event, Duration busy_for) {
  const double length = seconds_in(event.length);
  const bool only_moves = event.topic.kind == Kind::kPush || event.topic.kind == Kind::kSend;
  const double moved =
      only_moves ? length : std::min<double>(length, (event.unpacking + event.packing).count());
  calls += event.outcome == Outcome::kPaused ? 0 : 1;
  raised += event.outcome == Outcome::kRaised ? 1 : 0;
  queued += event.queued.count();
  moving += moved;
  running += length - moved;
  longest = std::max(longest, length);
  busy += seconds_in(busy_for);
  last_end = event.start + event.length;
}

}  // namespace shoal::recorder
