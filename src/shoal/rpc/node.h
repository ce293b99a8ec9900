#pragma once

#include <memory>

#include "shoal/memory/allocator.h"
#include "shoal/recorder/recorder.h"
#include "shoal/rpc/caller.h"
#include "shoal/rpc/reactor.h"

namespace shoal::rpc {

// What every process of a run has, driver or worker: memory to send from, and the means to call.
class Node : protected Reactor::Owner, protected Caller::Uplink {
 public:
  Caller& caller() { return caller_; }
  memory::Allocator& allocator() { return *allocator_; }

 protected:
  Node(Identity self, std::shared_ptr<memory::ArenaFile> arena, std::uint64_t memory_limit, wire::Bell bell,
       const sys::Fd& recorder_memory)
      : allocator_(std::make_shared<memory::Allocator>(std::move(arena), self.id, memory_limit)),
        recorder_(recorder_memory),
        reactor_(*this, std::move(bell)),
        caller_(self, reactor_, *this, recorder_) {}

  Reactor& reactor() { return reactor_; }
  recorder::Recorder& recorder() { return recorder_; }

 private:
  std::shared_ptr<memory::Allocator> allocator_;
  recorder::Recorder recorder_;
  Reactor reactor_;
  Caller caller_;
};

}  // namespace shoal::rpc
