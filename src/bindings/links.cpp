// Connections between hosts.

#include "bindings/bindings.h"

namespace shoal::bindings {

sys::Socket to_socket(const PySocket& detached) {
  const auto& [descriptor, key, is_caller] = detached;
  return {sys::Fd(descriptor), {.secret = to_string(key), .is_caller = is_caller}};
}

}  // namespace shoal::bindings
