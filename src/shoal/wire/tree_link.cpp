#include "shoal/wire/tree_link.h"

#include <utility>

#include "shoal/base/limits.h"

namespace shoal::wire {

std::size_t TreeLink::write(std::string_view bytes, Urgency urgency) {
  for (std::size_t at = 0; at < bytes.size(); at += limits::kBatchBytes)
    node_->send({.host = host_}, memory::Blob(std::string(bytes.substr(at, limits::kBatchBytes))));
  if (urgency != Urgency::kNever) node_->flush();
  return bytes.size();
}

bool TreeLink::read_into(std::string& buffer) {
  const memory::Blob bytes = std::exchange(arrived_, {});
  buffer += bytes.heap_bytes();
  return !bytes.empty();
}

}  // namespace shoal::wire
