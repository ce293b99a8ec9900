#include "shoal/recorder/recorder.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>
#include <utility>

namespace shoal::recorder {

static_assert(limits::kShownOpenEvents == 64, "one bit of a word for each");

sys::Fd Recorder::create_memory() { return sys::reserved_file("shoal-recorder", sizeof(Shared)); }

sys::Fd Recorder::create_stack_file() {
  sys::Fd file = sys::memory_file("shoal-stacks", 0);
  sys::check(::fcntl(file.get(), F_SETFL, O_APPEND), "make a file for stacks");
  return file;
}

Recorder::Recorder(const sys::Fd& memory) : memory_(memory, 0, sizeof(Shared)) {}

std::size_t Recorder::begin(const Event& event) {
  auto& shared = memory_.as<Shared>();
  const std::uint64_t mask = shared.open_mask.load(std::memory_order_relaxed);
  const auto free = static_cast<std::size_t>(std::countr_one(mask));
  if (free < shared.open.size()) {
    shared.open[free].store(event);
    shared.open_mask.store(mask | (std::uint64_t{1} << free), std::memory_order_release);
  }
  return free;
}

void Recorder::end(std::size_t shown, const Event& event, Duration busy_for) {
  record(event, busy_for);
  if (shown >= limits::kShownOpenEvents) return;
  std::atomic<std::uint64_t>& mask = memory_.as<Shared>().open_mask;
  mask.store(mask.load(std::memory_order_relaxed) & ~(std::uint64_t{1} << shown), std::memory_order_release);
}

std::vector<Event> Recorder::open_events() const {
  const Shared& shared = memory_.as<Shared>();
  std::vector<Event> events;
  for (std::uint64_t mask = shared.open_mask.load(std::memory_order_acquire); mask != 0; mask &= mask - 1)
    events.push_back(shared.open[static_cast<std::size_t>(std::countr_zero(mask))].load());
  return events;
}

void Recorder::record(const Event& event, Duration busy_for) {
  auto& shared = memory_.as<Shared>();
  const std::uint64_t index = shared.written.load(std::memory_order_relaxed);
  const auto words = std::bit_cast<Words>(event);
  auto& slot = shared.slots[index % shared.slots.size()];
  for (std::size_t word = 0; word < kWords; ++word) slot[word].store(words[word], std::memory_order_release);
  shared.written.store(index + 1, std::memory_order_release);
  if (event.topic.kind == Kind::kWait) return;
  add_to_total(event, busy_for);
  shared.counted.store(shared.counted.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

void Recorder::add_to_total(const Event& event, Duration busy_for) {
  auto total = std::ranges::find(totals_, event.topic, &Total::topic);
  if (total == totals_.end()) {
    // Spans may have endless names, and guests may come and go. They must leave room for the methods.
    const bool is_span = event.topic.kind == Kind::kSpan;
    std::size_t room = limits::kRecordedTopics - 2;  // for the two that follow
    if (event.topic.guest != 0) room = limits::kRecordedTopics * 3 / 4;
    if (is_span) room = limits::kRecordedTopics / 2;
    const Topic topic =
        totals_.size() < room ? event.topic : Topic::of(is_span ? Kind::kSpan : Kind::kCall, "(others)");
    total = std::ranges::find(totals_, topic, &Total::topic);
    if (total == totals_.end()) total = totals_.insert(total, {.topic = topic});
  }
  total->add(event, busy_for);
  memory_.as<Shared>().totals[static_cast<std::size_t>(total - totals_.begin())].store(*total);
}

std::vector<Total> Recorder::totals() const {
  std::vector<Total> totals;
  for (const Published<Total>& total : memory_.as<Shared>().totals) {
    if (total.version() == 0) break;
    totals.push_back(total.load());
  }
  return totals;
}

std::vector<Event> Recorder::read_new() {
  const Shared& shared = memory_.as<Shared>();
  const std::uint64_t end = shared.written.load(std::memory_order_acquire);
  const std::uint64_t oldest = std::max(read_, end - std::min<std::uint64_t>(end, shared.slots.size()));
  lost_ += oldest - read_;
  std::vector<Event> events;
  for (read_ = oldest; read_ < end; ++read_) {
    const auto& slot = shared.slots[read_ % shared.slots.size()];
    Words words{};
    for (std::size_t word = 0; word < kWords; ++word)
      words[word] = slot[word].load(std::memory_order_acquire);
    // The writer has come round to this slot, so the copy may be torn.
    if (shared.written.load(std::memory_order_acquire) >= read_ + shared.slots.size()) {
      ++lost_;
      continue;
    }
    const auto event = std::bit_cast<Event>(words);
    const Duration until = event.start + event.length;
    if (lost_ > 0) {
      const Duration from = read_until_ == Duration::zero() ? until : std::min(read_until_, until);
      events.push_back({.start = from,
                        .length = until - from,
                        .id = std::exchange(lost_, 0),
                        .outcome = Outcome::kReturned,
                        .topic = {.kind = Kind::kGap}});
    }
    events.push_back(event);
    read_until_ = until;
  }
  return events;
}

}  // namespace shoal::recorder
