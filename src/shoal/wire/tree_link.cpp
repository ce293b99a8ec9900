#include "shoal/wire/tree_link.h"

#include <utility>

#include "shoal/base/limits.h"

namespace shoal::wire {

std::size_t TreeLink::write(std::string_view bytes, Urgency urgency) {
  const Parcel parcel{.host = host_, .can_wait = static_cast<std::uint8_t>(urgency == Urgency::kWhenAwaited)};
  for (std::size_t at = 0; at < bytes.size(); at += limits::kBatchBytes)
    node_->send(parcel, memory::Blob(std::string(bytes.substr(at, limits::kBatchBytes))));
  if (urgency != Urgency::kNever) node_->flush();
  return bytes.size();
}

bool TreeLink::read_into(std::string& buffer) {
  const memory::Blob bytes = std::exchange(arrived_, {});
  buffer += bytes.heap_bytes();
  return !bytes.empty();
}

}  // namespace shoal::wire
