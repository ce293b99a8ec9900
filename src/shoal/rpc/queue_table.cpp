#include "shoal/rpc/queue_table.h"

#include <utility>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/text.h"
#include "shoal/sys/report.h"

namespace shoal::rpc {
namespace {

std::string items_in_words(std::uint64_t count) { return concat(count, count == 1 ? " item" : " items"); }

std::string contents_of(const QueueTable::Queue& queue) {
  return concat(items_in_words(queue.items.size()), " and ", byte_size(queue.bytes));
}

void copy_here(const Blob& blob) {
  // If this fails, the item is counted as lost when its host is.
  if (!blob.is_here()) blob.lease()->fetch({{.size = blob.size()}}, [](const std::string& /*trouble*/) {});
}

// Where a queue's losses stand among the unread errors. No call has this number.
CallId place_of_losses(QueueId id) { return ~CallId{id}; }

}  // namespace

QueueId QueueTable::open(std::string name, std::uint64_t items, std::uint64_t bytes) {
  if (std::ranges::any_of(queues_,
                          [&](const Queue& queue) { return !queue.is_closed && queue.name == name; }))
    throw BadInput(concat("a queue named '", name, "' is already open"));
  queues_.push_back(
      {.name = std::move(name), .most_items = items > 0 ? items : limits::kQueueItems, .most_bytes = bytes});
  return static_cast<QueueId>(queues_.size());
}

void QueueTable::close(QueueId id) {
  at(id).is_closed = true;
  advance(id);
}

void QueueTable::close_all() {
  for (QueueId id = 1; knows(id); ++id) close(id);
}

void QueueTable::add(const ActiveCall& call) {
  const QueueId id = call.route().queue;
  Queue& queue = at(id);
  (call.kind() == CallKind::kTake ? queue.takers : queue.producers)
      .insert(call.caller() == kDriver ? kDriver : (*registry_)[call.caller()].origin);
  if (call.kind() == CallKind::kTake) {
    queue.takes.emplace(call.number, call.id());
  } else if (queue.is_closed) {
    answers_.push_back({.call = call.id(),
                        .failure = Failure{.cause = Failure::Cause::kClosed,
                                           .text = concat("queue '", queue.name, "' is closed")}});
  } else {
    queue.puts.emplace(call.number, call.id());
    ++waiting_puts_;
    if (call.caller() != kDriver && leaving_.contains((*registry_)[call.caller()].host))
      copy_here(call.submit.arguments);
  }
  advance(id);
}

void QueueTable::on_retired(const ActiveCall& call) {
  Queue& queue = at(call.route().queue);
  const std::size_t puts = queue.puts.erase(call.number);
  waiting_puts_ -= puts;
  if (puts + queue.takes.erase(call.number) > 0) advance(call.route().queue);
}

void QueueTable::advance(QueueId id) {
  while (admit_next(at(id)) || serve_next(id)) {
  }
}

bool QueueTable::admit_next(Queue& queue) {
  if (queue.puts.empty()) return false;
  ActiveCall& put = calls_->at(queue.puts.begin()->second);
  const std::uint64_t size = put.submit.arguments.size();
  const bool fits = queue.items.size() < queue.most_items && queue.bytes + size <= queue.most_bytes;
  if (!fits && !queue.is_closed) return false;
  queue.puts.erase(queue.puts.begin());
  --waiting_puts_;
  queue.was_reported_full = queue.was_reported_full && !queue.puts.empty();
  Item item{.blob = std::move(put.submit.arguments),
            .host = put.caller() == kDriver ? kDriversHost : (*registry_)[put.caller()].host,
            .number = put.number};
  answers_.push_back({.call = put.id()});
  // Then its caller is gone too, and never learnt that it was put.
  if (is_lost(item)) return true;
  queue.items.push_back(std::move(item));
  queue.bytes += size;
  ++queue.put;
  return true;
}

bool QueueTable::serve_next(QueueId id) {
  Queue& queue = at(id);
  if (queue.takes.empty()) return false;
  const ActiveCall& take = calls_->at(queue.takes.begin()->second);
  const bool is_short = queue.items.size() < take.submit.count && !queue.is_closed;
  if (is_short && queue.puts.empty()) return false;
  queue.takes.erase(queue.takes.begin());
  Answer& answer = answers_.emplace_back(Answer{.call = take.id()});
  if (is_short) {
    answer.failure = {.text =
                          concat("take(", take.submit.count, ") can never be served: queue '", queue.name,
                                 "' is full with ", contents_of(queue),
                                 ". Take fewer, or raise its limit of ", byte_size(queue.most_bytes), ".")};
    return true;
  }
  queue.has_ended = queue.has_ended || queue.items.size() < take.submit.count;
  Loan loan{.queue = id};
  while (loan.items.size() < take.submit.count && !queue.items.empty()) {
    answer.results.push_back(loan.items.emplace_back(std::move(queue.items.front())).blob);
    queue.bytes -= answer.results.back().size();
    queue.items.pop_front();
  }
  if (!loan.items.empty()) loans_.emplace(take.id(), std::move(loan));
  return true;
}

void QueueTable::keep(CallId take) {
  if (const auto loan = loans_.extract(take)) at(loan.mapped().queue).taken += loan.mapped().items.size();
}

void QueueTable::note_fed(CallId take, CallId call) {
  if (Loan* loan = find_in(loans_, take)) {
    ++loan->calls;
    fed_.emplace(call, take);
  }
}

void QueueTable::settle_fed(CallId call, bool started) {
  while (const auto entry = fed_.extract(call)) {
    Loan* loan = find_in(loans_, entry.mapped());
    if (started) {
      keep(entry.mapped());
    } else if (loan != nullptr && --loan->calls == 0 && loan->is_given_back) {
      give_back(entry.mapped());
    }
  }
}

void QueueTable::give_back(CallId take) {
  Loan* known = find_in(loans_, take);
  if (known == nullptr) return;
  known->is_given_back = true;
  if (known->calls > 0) return;
  const auto entry = loans_.extract(take);
  Loan& loan = entry.mapped();
  Queue& queue = at(loan.queue);
  std::set<HostId> hosts;
  std::uint64_t lost = 0;
  for (Item& item : std::views::reverse(loan.items)) {
    if (is_lost(item)) {
      hosts.insert(item.host);
      ++lost;
      continue;
    }
    queue.bytes += item.blob.size();
    queue.items.insert(std::ranges::upper_bound(queue.items, item.number, {}, &Item::number),
                       std::move(item));
  }
  if (lost > 0) note_lost(loan.queue, lost, concat("with host ", registry_->names_of(hosts)));
  advance(loan.queue);
}

void QueueTable::on_exit(WorkerId worker, bool host_lost) {
  const auto those_of_worker = [worker](const auto& by_call) {
    std::vector<CallId> ids;
    auto entry = by_call.lower_bound(CallId{worker} << kCallCountBits);
    for (; entry != by_call.end() && caller_of(entry->first) == worker; ++entry) ids.push_back(entry->first);
    return ids;
  };
  for (const CallId call : those_of_worker(fed_)) {
    if (calls_->find(call) == nullptr) settle_fed(call, false);  // it died before it sent that
  }
  const std::string taker = (*registry_)[worker].label();
  for (const CallId take : those_of_worker(loans_)) {
    const Loan& loan = loans_.at(take);
    if (host_lost && !loan.is_given_back) {
      // Its word that it kept them may be what never came, and none may be taken twice.
      note_lost(loan.queue, loan.items.size(), concat("with the host of ", taker, ", which was taking them"));
      loans_.erase(take);
      continue;
    }
    if (at(loan.queue).has_ended && loan.calls == 0 && !(*registry_)[worker].was_stopped()) {
      sys::report(concat(taker, " died before it read ", items_in_words(loan.items.size()), ". Queue '",
                         at(loan.queue).name,
                         "' has them again, but its other takers may have seen its end."));
    }
    give_back(take);
  }
}

void QueueTable::on_host_leaving(HostId host) {
  leaving_.insert(host);
  const auto hand_on = [host](const Item& item) {
    if (item.host == host) copy_here(item.blob);
  };
  for (const Queue& queue : queues_) {
    std::ranges::for_each(queue.items, hand_on);
    for (const auto& [number, put] : queue.puts) {
      if (caller_of(put) != kDriver)
        hand_on({.blob = calls_->at(put).submit.arguments, .host = (*registry_)[caller_of(put)].host});
    }
  }
  for (const auto& [take, loan] : loans_) std::ranges::for_each(loan.items, hand_on);
}

bool QueueTable::is_lost(const Item& item) const { return lost_.contains(item.host) && !item.blob.is_here(); }

void QueueTable::on_host_lost(HostId host) {
  lost_.insert(host);
  for (QueueId id = 1; knows(id); ++id) {
    Queue& queue = at(id);
    const auto lost = std::erase_if(queue.items, [&](const Item& item) {
      const bool is_gone = is_lost(item);
      if (is_gone) queue.bytes -= item.blob.size();
      return is_gone;
    });
    if (lost > 0) note_lost(id, lost, concat("with host ", registry_->names_of({host})));
    advance(id);
  }
}

void QueueTable::note_lost(QueueId id, std::uint64_t count, const std::string& how) {
  Queue& queue = at(id);
  queue.lost += count;
  sys::report(concat("queue '", queue.name, "' has lost ", items_in_words(count), " ", how, "."));
  unread_->forgive(place_of_losses(id));
  unread_->add({.call = place_of_losses(id),
                .line = concat("queue '", queue.name, "' lost ", items_in_words(queue.lost),
                               ". A program that expects such losses reads queue.lost.")});
}

std::uint64_t QueueTable::count_lost(QueueId id) {
  unread_->forgive(place_of_losses(id));
  return at(id).lost;
}

void QueueTable::tick(std::uint64_t now) {
  for (Queue& queue : queues_) {
    if (queue.puts.empty() || queue.was_reported_full) continue;
    const ActiveCall& put = calls_->at(queue.puts.begin()->second);
    if ((now - put.tick) * limits::kTick < limits::kQuietWait) continue;
    queue.was_reported_full = true;
    sys::report(concat("queue '", queue.name, "' is full with ", contents_of(queue), ", and ",
                       put.caller() == kDriver ? "the driver" : (*registry_)[put.caller()].label(),
                       " has waited ", time_span(limits::kQuietWait),
                       " to put. Its takers are slower than its producers."));
  }
}

std::string QueueTable::explain(const ActiveCall& call) const {
  const Queue& queue = (*this)[call.route().queue];
  if (call.kind() == CallKind::kPut)
    return concat(call.title(), ", waits for room in queue '", queue.name, "', which is full with ",
                  contents_of(queue));
  const auto ahead = std::distance(queue.takes.begin(), queue.takes.find(call.number));
  return concat(call.title(), ", waits for ", items_in_words(call.submit.count), " from queue '", queue.name,
                "', which has ", queue.items.size(),
                ahead > 0 ? concat(", behind ", ahead, " earlier take", ahead > 1 ? "s" : "") : "");
}

}  // namespace shoal::rpc
