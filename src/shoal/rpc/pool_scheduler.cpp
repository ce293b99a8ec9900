#include "shoal/rpc/pool_scheduler.h"

#include <csignal>
#include <utility>

#include "shoal/base/limits.h"
#include "shoal/base/text.h"

namespace shoal::rpc {

PoolId PoolScheduler::open(std::string name, std::size_t limit) {
  pools_.push_back({.name = std::move(name), .limit = limit > 0 ? limit : SIZE_MAX});
  return static_cast<PoolId>(pools_.size());
}

void PoolScheduler::add_member(PoolId id, std::uint32_t index, std::vector<Target> ranks, bool is_admitted) {
  if (at(id).refusal) return;
  const auto member = std::make_shared<Member>(
      Member{.pool = id, .index = index, .ranks = std::move(ranks), .is_admitted = is_admitted});
  at(id).members[index] = member;
  for (const Target& rank : member->ranks) {
    members_[rank.worker] = member;
    lowest_ = std::min(lowest_, rank.worker);
    highest_ = std::max(highest_, rank.worker);
    at(id).origins.insert((*registry_)[rank.worker].origin);
  }
  in_flux_ = true;
  update(*member);
}

// One that goes from push to push would never be free. So it gets a call that then runs between two of them,
// unless it has such a call already: only its last may be unstarted or plain.
void PoolScheduler::admit(PoolId id, std::uint32_t index, Admission admission) {
  const auto* found = find_in(at(id).members, index);
  if (found == nullptr) return;
  Member& member = **found;
  member.is_admitted = admission == Admission::kAll;
  member.takes_own_calls = admission == Admission::kOwnCalls;
  const Ticket* last = find_in(tickets_, member.last_call);
  const bool has_one = last != nullptr && last->member == *found && !calls_->at(member.last_call).is_async;
  member.is_owed_call = member.is_admitted && !std::exchange(member.was_free, false) && !has_one;
  update(member);
}

// An async method looks the same until its arguments are unpacked, so a new one gets the benefit of the
// doubt.
bool PoolScheduler::is_in_plain_call(PoolId id, std::uint32_t index) const {
  const auto* member = find_in((*this)[id].members, index);
  const ActiveCall* call = member != nullptr ? calls_->find((*member)->last_call) : nullptr;
  if (call == nullptr || !call->started || call->is_async || is_free(**member)) return false;
  return (*this)[id].plain_methods.contains(call->route().method) ||
         now_ - tickets_.at(call->id()).since >= limits::kPatientTicks;
}

void PoolScheduler::kill_member(PoolId id, std::uint32_t index, const std::string& reason) {
  if (const auto* member = find_in(at(id).members, index); member != nullptr && !(*member)->refusal)
    kill(std::shared_ptr(*member), reason);
}

void PoolScheduler::remove_member(PoolId id, std::uint32_t index) {
  if (const auto* member = find_in(at(id).members, index)) {
    (*member)->is_leaving = in_flux_ = true;
    (*member)->last_number = calls_->submitted();
    // Its keys' earlier calls may not have reached its own line yet.
    for (const auto& [number, call] : Line(at(id).waiting)) {
      Ticket& ticket = tickets_.at(call);
      if (ticket.key && ticket.key->member == *member) line_up(calls_->at(call), ticket);
    }
    update(**member);
  }
}

void PoolScheduler::close(PoolId id, Failure refusal) {
  Pool& pool = at(id);
  if (pool.refusal) return;
  pool.refusal = std::move(refusal);
  for (const auto& [index, member] : std::exchange(pool.members, {})) {
    member->is_gone = true;
    for (const Target& rank : member->ranks) members_.erase(rank.worker);
  }
  pool.with_room.clear();
  pool.with_own_calls.clear();
  pool.keys.clear();
  pool.size = 0;
  for (auto& [id_of_call, ticket] : tickets_) {
    const ActiveCall& call = calls_->at(id_of_call);
    if (call.route().pool != id || ticket.member) continue;
    leave_line(call, ticket);
    refuse(id_of_call, *pool.refusal);
    ticket.key = nullptr;
  }
}

PoolScheduler::Member* PoolScheduler::find_member(WorkerId worker) const {
  const auto* member = find_in(members_, worker);
  return member != nullptr ? member->get() : nullptr;
}

const PoolScheduler::Member* PoolScheduler::holder_of_key(const ActiveCall& call) const {
  const Ticket* ticket = find_in(tickets_, call.id());
  return ticket != nullptr && ticket->key && !ticket->member ? ticket->key->member.get() : nullptr;
}

std::shared_ptr<const Route> PoolScheduler::to_each_member(const Route& route) const {
  auto each = std::make_shared<Route>(route);
  for (const auto& [index, member] : (*this)[route.pool].members) {
    if (member->refusal || member->is_leaving) continue;
    for (const Target& rank : member->ranks)
      each->targets.push_back({.worker = rank.worker, .group = each->groups, .answers = rank.answers});
    ++each->groups;
  }
  return each;
}

// Members

void PoolScheduler::forget_finished(std::vector<CallId>& calls) const {
  std::erase_if(calls, [this](CallId call) { return calls_->find(call) == nullptr; });
}

// Only its own part in one counts, or a slow member would keep the others from leaving.
bool PoolScheduler::has_call_to_all(const Member& member) const {
  const auto is_its = [&](WorkerId worker) { return member_of(worker) == &member; };
  return std::ranges::any_of(member.calls_to_all, [&](CallId id) {
    const ActiveCall* call = calls_->find(id);
    return call != nullptr && (call->is_held() || std::ranges::any_of(call->missing(), is_its));
  });
}

bool PoolScheduler::is_free(const Member& member) const {
  return std::ranges::all_of(member.ranks, [this](const Target& rank) {
    return registry_->load_of(rank.worker).blocking == 0 && !barriers_->is_gated(rank.worker);
  });
}

bool PoolScheduler::has_room(const Member& member) const {
  return member.is_ready && (member.is_admitted || member.takes_own_calls) && !member.refusal &&
         member.running < (*this)[member.pool].limit && (member.is_owed_call || is_free(member));
}

void PoolScheduler::update(Member& member) {
  if (member.is_gone) return;
  follow_workers(member);
  Pool& pool = at(member.pool);
  if (const auto listed = std::exchange(member.listed_as, std::nullopt)) pool.with_room.erase(*listed);
  pool.with_own_calls.erase(member.index);
  if (member.is_admitted && !member.was_free && is_free(member)) {
    member.was_free = true;
    member.is_owed_call = false;
  }
  if (has_room(member)) {
    if (!member.is_leaving && (member.is_admitted || pool.size == 1))
      pool.with_room.insert(member.listed_as.emplace(member.running, member.last_picked, member.index));
    if (!member.waiting.empty()) pool.with_own_calls.insert(member.index);
    if (!member.waiting.empty() || !pool.waiting.empty()) changed_.push_back(member.pool);
  }
  const auto has_exited = [this](const Target& rank) { return (*registry_)[rank.worker].has_exited; };
  if (member.refusal && std::ranges::all_of(member.ranks, has_exited)) forget(member);
}

// A member becomes ready, leaves and dies as a whole.
void PoolScheduler::follow_workers(Member& member) {
  if (member.refusal) return;
  const auto order_end = [&](Order::Kind kind) {
    orders_.push_back(
        {.kind = kind, .member = at(member.pool).members.at(member.index), .failure = member.refusal});
  };
  bool is_built = true;
  for (const Target& rank : member.ranks) {
    const WorkerInfo& info = (*registry_)[rank.worker];
    is_built = is_built && info.is_built;
    if (!info.refusal) continue;
    member.refusal = info.refusal;
    order_end(info.was_stopped() ? Order::Kind::kStop : Order::Kind::kKill);
    return;
  }
  if (is_built && !std::exchange(member.is_ready, true))
    outbox_->tell_supervisor({.kind = PoolEvent::Kind::kReady, .pool = member.pool, .member = member.index});
  member.was_admitted = member.was_admitted || member.is_admitted;
  const bool can_serve = member.is_ready && member.was_admitted;
  if (member.is_leaving && member.running == 0 && !has_call_to_all(member) &&
      (!can_serve || (member.waiting.empty() && is_free(member)))) {
    member.refusal = std::make_shared<const Failure>(
        Failure{.cause = Failure::Cause::kStopped, .text = label_of(member) + " has left its pool"});
    order_end(Order::Kind::kStop);
  }
}

void PoolScheduler::forget(Member& member) {
  Pool& pool = at(member.pool);
  const auto kept = pool.members.extract(member.index);
  member.is_gone = true;
  for (const Target& rank : member.ranks) members_.erase(rank.worker);
  pool.lost_members += member.is_leaving ? 0 : 1;
  for (const auto& [number, id] : Line(member.waiting)) line_up(calls_->at(id), tickets_.at(id));
  const Failure& cause = *member.refusal;
  outbox_->tell_supervisor({.kind = PoolEvent::Kind::kGone,
                            .pool = member.pool,
                            .member = member.index,
                            .cause = concat(cause.text, cause.details.empty() ? "" : "\n", cause.details)});
}

std::string PoolScheduler::label_of(const Member& member) const {
  const auto rank_of = [this](const Target& rank) { return (*registry_)[rank.worker].rank; };
  std::vector<std::uint32_t> ranks = transformed(member.ranks, rank_of);
  std::ranges::sort(ranks);
  return concat((*this)[member.pool].name, "[", rank_list(ranks), "]");
}

// Calls

void PoolScheduler::add(const ActiveCall& call) {
  Ticket& ticket = tickets_[call.id()];
  if (const std::string& name = call.submit.key; !name.empty()) {
    std::shared_ptr<Key>& key = at(call.route().pool).keys[name];
    if (!key) key = std::make_shared<Key>(Key{.name = name});
    ticket.key = key;
  }
  if (call.submit.fed) line_up(call, ticket);
}

void PoolScheduler::add_call_to_all(const ActiveCall& call) {
  for (const auto& [index, member] : at(call.route().pool).members) {
    if (member->refusal || member->is_leaving) continue;
    if (member->calls_to_all.size() == member->calls_to_all.capacity()) forget_finished(member->calls_to_all);
    member->calls_to_all.push_back(call.id());
  }
}

void PoolScheduler::on_fed(const ActiveCall& call) { line_up(call, tickets_.at(call.id())); }

// Where it waits, if it need not fail.
void PoolScheduler::line_up(const ActiveCall& call, Ticket& ticket) {
  leave_line(call, ticket);
  Pool& pool = at(call.route().pool);
  if (pool.refusal) {
    refuse(call.id(), *pool.refusal);
    return;
  }
  Key* key = ticket.key.get();
  if (key != nullptr && key->member && (key->member->is_gone || call.number > key->member->last_number)) {
    if (key->calls > 0) {
      const Member& lost = *key->member;
      const std::string why = lost.is_leaving ? "it has left the pool" : lost.refusal->text;
      refuse(
          call.id(),
          {.cause = Failure::Cause::kKeyMoved,
           .text = concat(call.title(), ", was not run: key ", key->name, " was on ", label_of(lost),
                          ", and what was kept there is gone. Calling again binds the key anew.\n  ", why)});
      if (const auto* known = find_in(pool.keys, key->name); known && known->get() == key)
        pool.keys.erase(key->name);
      return;
    }
    key->member = nullptr;
  }
  Member* member = key != nullptr ? key->member.get() : nullptr;
  ticket.line = member != nullptr ? &member->waiting : &pool.waiting;
  ticket.line->emplace(call.number, call.id());
  if (member != nullptr) {
    update(*member);
  } else if (!pool.with_room.empty()) {
    changed_.push_back(call.route().pool);
  }
}

void PoolScheduler::leave_line(const ActiveCall& call, Ticket& ticket) {
  if (Line* line = std::exchange(ticket.line, nullptr)) line->erase(call.number);
}

void PoolScheduler::leave_member(Ticket& ticket) {
  const std::shared_ptr<Member> member = std::exchange(ticket.member, nullptr);
  --member->running;
  --running_;
  update(*member);
}

void PoolScheduler::refuse(CallId call, Failure failure) {
  orders_.push_back({.kind = Order::Kind::kRefuse,
                     .call = call,
                     .failure = std::make_shared<const Failure>(std::move(failure))});
}

void PoolScheduler::take_back(const ActiveCall& call) {
  Ticket& ticket = tickets_.at(call.id());
  ++ticket.recalls;
  if (ticket.key && --ticket.key->calls == 0) {
    // Nothing is kept there for the key, so all its calls can go elsewhere.
    ticket.key->member = nullptr;
    for (const auto& [number, id] : Line(ticket.member->waiting)) {
      if (Ticket& other = tickets_.at(id); other.key == ticket.key) line_up(calls_->at(id), other);
    }
  }
  line_up(call, ticket);
  leave_member(ticket);
}

void PoolScheduler::on_cancelled(const ActiveCall& call) {
  Ticket& ticket = tickets_.at(call.id());
  ticket.is_cancelled = true;
  ticket.since = now_;
}

void PoolScheduler::on_retired(const ActiveCall& call) {
  const auto entry = tickets_.extract(call.id());
  Ticket& ticket = entry.mapped();
  leave_line(call, ticket);
  if (ticket.member) {
    Pool& pool = at(call.route().pool);
    ++pool.finished;
    if (call.is_sound() && !call.is_async) pool.plain_methods.insert(call.route().method);
    leave_member(ticket);
  } else if (ticket.key && ticket.key->member) {
    update(*ticket.key->member);
  }
}

std::optional<PoolScheduler::Order> PoolScheduler::next_order() {
  while (orders_.empty() && !changed_.empty()) {
    if (!place_next(at(changed_.back()))) changed_.pop_back();
  }
  if (orders_.empty()) return std::nullopt;
  Order order = std::move(orders_.front());
  orders_.pop_front();
  return order;
}

// The oldest call that can go. One whose key was bound after it came moves to that member's line when it
// reaches the front, and so stays ahead of its key's later calls.
bool PoolScheduler::place_next(Pool& pool) {
  const bool can_any_go = !pool.waiting.empty() && !pool.with_room.empty();
  std::shared_ptr<Member> member;
  if (!pool.with_own_calls.empty()) member = pool.members.at(*pool.with_own_calls.begin());
  if (member && can_any_go && *pool.waiting.begin() < *member->waiting.begin()) member = nullptr;
  if (!member && !can_any_go) return false;
  const ActiveCall& call = calls_->at((member ? member->waiting : pool.waiting).begin()->second);
  Ticket& ticket = tickets_.at(call.id());
  if (!member && ticket.key && ticket.key->member) {
    line_up(call, ticket);
    return true;
  }
  if (!member) member = pool.members.at(std::get<2>(*pool.with_room.begin()));
  // A mesh's call or a push may have come to it since it was listed.
  if (has_room(*member)) {
    bind(call, ticket, member);
  } else {
    update(*member);
  }
  return true;
}

// The sequencer reports the member's change once it has sent the call.
void PoolScheduler::bind(const ActiveCall& call, Ticket& ticket, const std::shared_ptr<Member>& member) {
  leave_line(call, ticket);
  ticket.member = member;
  ticket.since = now_;
  if (ticket.key) {
    ticket.key->member = member;
    ++ticket.key->calls;
  }
  ++member->running;
  ++running_;
  member->is_owed_call = false;
  member->last_call = call.id();
  member->last_picked = ++picks_;
  orders_.push_back({.kind = Order::Kind::kDispatch, .call = call.id(), .member = member});
}

// Time

void PoolScheduler::tick(std::uint64_t now) {
  now_ = now;
  in_flux_ = false;
  for (const Pool& pool : pools_) {
    for (const auto& member : transformed(pool.members, [](const auto& entry) { return entry.second; })) {
      update(*member);
      in_flux_ = in_flux_ || !member->is_ready || member->is_leaving;
      if (!member->refusal) look_at_last_call(member);
    }
  }
}

// No other can be unstarted, or a plain method.
void PoolScheduler::look_at_last_call(const std::shared_ptr<Member>& member) {
  const Ticket* ticket = find_in(tickets_, member->last_call);
  if (ticket == nullptr || ticket->member != member) return;
  const ActiveCall& call = calls_->at(member->last_call);
  const std::uint64_t ticks = now_ - ticket->since;
  const Duration deadline(call.route().deadline_ns);
  if (ticket->is_cancelled) {
    const bool is_async = call.is_async || (*this)[member->pool].async_methods.contains(call.route().method);
    if (!is_async && ticks >= limits::kPatientTicks) kill(member, call.title() + ", was cancelled");
  } else if (call.started || !call.is_sound()) {
    return;
  } else if (call.ballot == ActiveCall::Ballot::kNone) {
    // Ever more patiently, or one whose arguments are slow to come would go round for ever.
    if (ticks >= limits::kPatientTicks << std::min(ticket->recalls, 16U))
      orders_.push_back({.kind = Order::Kind::kRecall, .call = call.id()});
  } else if (deadline > Duration::zero() && ticks * limits::kTick > deadline + limits::kCancelGrace) {
    kill(member, concat("it was frozen for the whole deadline of ", call.title()));
  }
}

void PoolScheduler::kill(const std::shared_ptr<Member>& member, const std::string& reason) {
  const WorkerId first = member->ranks.front().worker;
  Failure failure{.cause = Failure::Cause::kDied,
                  .text = concat(label_of(*member), " was replaced, because ", reason, "."),
                  .rank = (*registry_)[first].rank,
                  .signal = SIGKILL,
                  .ends_worker = first};
  member->refusal = std::make_shared<const Failure>(std::move(failure));
  orders_.push_back({.kind = Order::Kind::kKill, .member = member, .failure = member->refusal});
  update(*member);
}

std::string PoolScheduler::explain(const ActiveCall& call) const {
  const Pool& pool = (*this)[call.route().pool];
  const Ticket& ticket = tickets_.at(call.id());
  const auto ahead = ticket.line ? std::distance(ticket.line->begin(), ticket.line->find(call.number)) : 0;
  const std::string behind = ahead > 0 ? concat(", behind ", ahead, " other call", ahead > 1 ? "s" : "") : "";
  if (ticket.key && ticket.key->member)
    return concat(call.title(), ", waits for ", label_of(*ticket.key->member), ", which has its key", behind);
  const auto serving = std::ranges::count_if(pool.members, [](const auto& entry) {
    return entry.second->is_ready && entry.second->is_admitted && !entry.second->refusal;
  });
  const auto starting = std::max<std::ptrdiff_t>(0, static_cast<std::ptrdiff_t>(pool.size) - serving);
  return concat(call.title(), ", waits for a member of pool '", pool.name, "'", behind, ": ", serving,
                " busy", starting > 0 ? concat(", ", starting, " starting") : "");
}

}  // namespace shoal::rpc
