#pragma once

#include <memory>

#include "shoal/memory/pool.h"
#include "shoal/recorder/recorder.h"
#include "shoal/rpc/caller.h"
#include "shoal/rpc/reactor.h"

namespace shoal::rpc {

// What every process of a run has, driver or worker: memory to send from, and the means to call.
class Node : protected Reactor::Owner, protected Caller::Uplink {
 public:
  Caller& caller() { return caller_; }
  memory::Pool& pool() { return *pool_; }

 protected:
  Node(Identity self, std::shared_ptr<memory::ArenaFile> arena, std::uint64_t memory_limit, wire::Bell bell,
       const sys::Fd& recorder_memory)
      : pool_(std::make_shared<memory::Pool>(std::move(arena), self.id, memory_limit)),
        recorder_(recorder_memory),
        reactor_(*this, std::move(bell)),
        caller_(self, reactor_, *this, recorder_) {}

  Reactor& reactor() { return reactor_; }
  recorder::Recorder& recorder() { return recorder_; }

  // A chore. Returns when to do it again.
  Time trim_pool(Time now) {
    if (now >= next_trim_) {
      pool_->trim_unused();
      next_trim_ = now + limits::kPoolLifetime;
    }
    return next_trim_;
  }

 private:
  std::shared_ptr<memory::Pool> pool_;
  recorder::Recorder recorder_;
  Reactor reactor_;
  Caller caller_;
  Time next_trim_;
};

}  // namespace shoal::rpc
