#include "shoal/recorder/recorder.h"

#include <fcntl.h>

#include <algorithm>
#include <bit>

#include "shoal/base/clock.h"

namespace shoal::recorder {

sys::Fd Recorder::create_memory() {
  sys::Fd memory = sys::memory_file("shoal-recorder", sizeof(Ring));
  sys::reserve(memory, 0, sizeof(Ring));
  return memory;
}

sys::Fd Recorder::create_stack_file() {
  sys::Fd file = sys::memory_file("shoal-stacks", 0);
  sys::check(::fcntl(file.get(), F_SETFL, O_APPEND), "make a file for stacks");
  return file;
}

Recorder::Recorder(const sys::Fd& memory) : memory_(memory, 0, sizeof(Ring)) {}

Time Recorder::record(Happening what, std::uint64_t call, std::uint64_t parent, std::string_view method) {
  Ring& ring = memory_.as<Ring>();
  const std::uint64_t index = ring.written.load(std::memory_order_relaxed);
  const Time now = Clock::now();
  Event event{
      .nanoseconds = static_cast<std::uint64_t>(std::chrono::nanoseconds(now.time_since_epoch()).count()),
      .call = call,
      .parent = parent,
      .sequence = static_cast<std::uint32_t>(index),
      .what = what};
  method.copy(event.method.data(), event.method.size());
  const auto words = std::bit_cast<Words>(event);
  auto& slot = ring.slots[index % ring.slots.size()];
  for (std::size_t word = 0; word < kWords; ++word) slot[word].store(words[word], std::memory_order_release);
  ring.written.store(index + 1, std::memory_order_release);
  return now;
}

std::vector<Event> Recorder::read_new() {
  const Ring& ring = memory_.as<Ring>();
  const std::uint64_t end = ring.written.load(std::memory_order_acquire);
  std::vector<Event> events;
  for (read_ = std::max(read_, end - std::min<std::uint64_t>(end, ring.slots.size())); read_ < end; ++read_) {
    const auto& slot = ring.slots[read_ % ring.slots.size()];
    Words words{};
    for (std::size_t word = 0; word < kWords; ++word)
      words[word] = slot[word].load(std::memory_order_acquire);
    // Otherwise the writer has come round to this slot, and the copy may be torn.
    if (ring.written.load(std::memory_order_acquire) < read_ + ring.slots.size()) {
      events.push_back(std::bit_cast<Event>(words));
    }
  }
  return events;
}

}  // namespace shoal::recorder
