#pragma once

#include "shoal/base/noncopyable.h"
#include "shoal/rpc/messages.h"

namespace shoal::rpc {

// How the sequencer and its parts act on the run, since they do no I/O. None of these may call back.
class Outbox : public Interface {
 public:
  // To a worker, or to any process as a caller.
  virtual void send(WorkerId to, FromSequencer message) = 0;
  // Asks for Sequencer::on_exit() of those workers that are dying now, and then for on_probed().
  virtual void probe(CallId call, std::vector<WorkerId> workers) = 0;
  // Ends the worker's process if it has not ended itself after a grace period.
  virtual void end(WorkerId worker, const std::string& reason) = 0;
};

}  // namespace shoal::rpc
