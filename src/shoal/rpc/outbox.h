#pragma once

#include <span>

#include "shoal/base/noncopyable.h"
#include "shoal/rpc/call_table.h"

namespace shoal::rpc {

// For the supervisor of the run's pools, which starts and replaces their members.
struct PoolEvent {
  enum class Kind : std::uint8_t { kReady, kGone, kRequest, kTimeout };

  Kind kind = Kind::kReady;
  PoolId pool = 0;
  std::uint32_t member = 0;
  std::string cause{};  // why it has gone
  CallId call = 0;      // of a request
  Blob arguments{};
};

// How the sequencer and its parts act on the run, since they do no I/O. None of these may call back.
class Outbox : public Interface {
 public:
  // To a worker, or to any process as a caller.
  virtual void send(WorkerId to, FromSequencer message) = 0;
  // To each of the ranks, with its own call rank, `answers` and pieces, if there are any.
  virtual void invoke(Invoke call, std::span<const ActiveCall::Rank> ranks, std::vector<Blobs> pieces) = 0;
  // Asks for Sequencer::on_exit() of those workers that are dying now, and then for on_probed().
  virtual void probe(CallId call, std::vector<WorkerId> workers) = 0;
  // Ends the worker's process if it has not ended itself after a grace period.
  virtual void end(WorkerId worker, const std::string& reason) = 0;
  // As end(), at once.
  virtual void kill(WorkerId worker, const std::string& reason) = 0;
  virtual void tell_supervisor(PoolEvent event) = 0;
};

}  // namespace shoal::rpc
