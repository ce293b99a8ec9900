#pragma once

#include <memory>
#include <vector>

#include "shoal/base/json.h"
#include "shoal/base/noncopyable.h"

namespace shoal::agent {

// How busy and full this host's NVIDIA GPUs are. It asks the driver's library, which starts no CUDA context,
// from a thread of its own, since a sick GPU can block a question for ever.
class GpuWatch : NonCopyable {
 public:
  GpuWatch();
  ~GpuWatch();

  // Empty without the library.
  [[nodiscard]] std::vector<JsonObject> latest() const;

 private:
  struct Shared;

  std::shared_ptr<Shared> shared_;
};

}  // namespace shoal::agent
