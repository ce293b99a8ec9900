// How a weight push gets its turn on two meshes.
//
// Its ranks wait for each other inside it, so it must not be queued behind a method that needs one of them: a
// trainer's step that calls the sampler, or the reverse. It is queued only once they are all between calls.
// Marks show that: first through the sources' queues, while targets serve as usual, and then through the
// targets'. Other callers' calls wait behind the marks, unless a rank that is still busy may be waiting on
// them.
#include <algorithm>

#include "shoal/base/error.h"
#include "shoal/rpc/sequencer.h"

namespace shoal::rpc {
namespace {

bool share_a_worker(const Route& left, const Route& right) {
  std::unordered_set<WorkerId> workers;
  for (const Target& target : left.targets) workers.insert(target.worker);
  return std::ranges::any_of(right.targets,
                             [&](const Target& target) { return workers.contains(target.worker); });
}

}  // namespace

bool Sequencer::Gate::is_clear() const {
  return std::ranges::all_of(marks, [](const auto& entry) { return entry.second == 0; });
}

bool Sequencer::is_early(const ActiveCall& call) {
  return call.submit.route->kind == CallKind::kPush && (!call.submit.fed || call.earlier_calls > 0);
}

void Sequencer::mark(CallId push, Gate& gate, WorkerId worker) {
  ++gate.marks[worker];
  outbox_->send(worker, Mark{push});
}

void Sequencer::advance_gates() {
  std::erase_if(ungated_, [this](CallId id) {
    const ActiveCall* push = find(id);
    if (push == nullptr) return true;
    const Route& route = *push->submit.route;
    const auto is_rival = [&](const auto& other) {
      return share_a_worker(route, *calls_.at(other.first).submit.route);
    };
    if (is_early(*push) || std::ranges::any_of(gates_, is_rival)) return false;
    Gate& gate = gates_[id];
    for (const Target& target : std::span(route.targets).first(route.sources)) mark(id, gate, target.worker);
    return true;
  });
  for (auto& [id, gate] : gates_) {
    const Route& route = *calls_.at(id).submit.route;
    if (!gate.is_clear()) continue;
    for (const Target& target : route.targets) {
      if (!gate.marks.contains(target.worker)) mark(id, gate, target.worker);
    }
  }
}

void Sequencer::on(WorkerId from, Mark message) {
  const auto gate = gates_.find(message.call);
  if (gate == gates_.end()) return;
  const auto marks = gate->second.marks.find(from);
  if (marks == gate->second.marks.end() || marks->second == 0) throw Error("a mark came back twice");
  if (--marks->second == 0 && gate->second.is_clear()) pending_changed_ = true;
}

// Workers that have not reached a mark, those that run calls of theirs, and so on.
std::unordered_set<WorkerId> Sequencer::awaited_workers() const {
  std::unordered_set<WorkerId> awaited;
  for (const auto& [id, gate] : gates_) {
    for (const auto& [worker, marks] : gate.marks) {
      if (marks > 0) awaited.insert(worker);
    }
  }
  for (std::size_t before = 0; std::exchange(before, awaited.size()) != awaited.size();) {
    for (const auto& [id, call] : calls_) {
      if (!awaited.contains(caller_of(id))) continue;
      for (const CallRank& rank : call.ranks) {
        if (!rank.done) awaited.insert(rank.target.worker);
      }
    }
  }
  return awaited;
}

std::optional<CallId> Sequencer::gate_before(const ActiveCall& call) const {
  const WorkerId caller = caller_of(call.submit.call);
  for (const auto& [push, gate] : gates_) {
    const auto is_marked = [&gate](const Target& target) { return gate.marks.contains(target.worker); };
    if (caller_of(push) != caller && std::ranges::any_of(call.submit.route->targets, is_marked)) return push;
  }
  return std::nullopt;
}

// A call that was let through goes ahead of the push, so its ranks must reach a new mark.
void Sequencer::note_at_gates(const ActiveCall& call) {
  if (gates_.erase(call.submit.call) > 0) pending_changed_ = true;
  for (auto& [push, gate] : gates_) {
    for (const CallRank& rank : call.ranks) {
      if (gate.marks.contains(rank.target.worker)) mark(push, gate, rank.target.worker);
    }
    pending_changed_ = pending_changed_ || caller_of(call.submit.call) != kDriver;
  }
}

}  // namespace shoal::rpc
