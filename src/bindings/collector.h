#pragma once

#include "bindings/bindings.h"
#include "shoal/base/noncopyable.h"

namespace shoal::bindings {

// Puts off garbage collection while many objects are made, none of which is garbage.
//
// Other threads and the user's own code may run meanwhile. So it raises the first threshold, and leaves
// gc.disable() alone: a threshold that the user has set in between can be told from this one, and is kept.
// Pauses do not add up. The first to begin ends them all, so threads cannot put collection off for ever.
class CollectorPause : NonCopyable {
 public:
  explicit CollectorPause(bool is_worth_it = true);
  ~CollectorPause();

 private:
  bool is_first_ = false;
};

void bind_collector(nb::module_& module);

}  // namespace shoal::bindings
