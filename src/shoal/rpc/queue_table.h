#pragma once

#include <deque>
#include <map>
#include <set>

#include "shoal/rpc/call_table.h"
#include "shoal/rpc/registry.h"
#include "shoal/rpc/unread_errors.h"

namespace shoal::rpc {

// A run's queues. An item is the address of a blob, whose bytes stay where its producer wrote them.
//
// A take's items are only lent until its caller keeps them, which it does just before they are used. So a
// take that is given up, or whose caller dies, consumes nothing, whenever that happens.
class QueueTable {
 public:
  struct Item {
    Blob blob{};
    HostId host = kDriversHost;
    std::uint64_t number = 0;  // of its put
  };

  struct Queue {
    std::string name{};
    std::uint64_t most_items = 0;
    std::uint64_t most_bytes = 0;
    std::deque<Item> items{};
    std::uint64_t bytes = 0;
    std::map<std::uint64_t, CallId> puts{};  // those that wait, by their numbers
    std::map<std::uint64_t, CallId> takes{};
    std::set<WorkerId> producers{};  // so far, by origin
    std::set<WorkerId> takers{};
    std::uint64_t put = 0;  // items, so far
    std::uint64_t taken = 0;
    std::uint64_t lost = 0;
    bool is_closed = false;
    bool has_ended = false;  // a taker has been told so
    bool was_reported_full = false;
  };

  QueueTable(CallTable& calls, Registry& registry, UnreadErrors& unread)
      : calls_(&calls), registry_(&registry), unread_(&unread) {}

  // No `items` means limits::kQueueItems. Throws BadInput if an open queue has that name.
  QueueId open(std::string name, std::uint64_t items, std::uint64_t bytes);
  [[nodiscard]] bool knows(QueueId id) const { return id > 0 && id <= queues_.size(); }
  [[nodiscard]] const Queue& operator[](QueueId id) const { return queues_.at(id - 1); }
  [[nodiscard]] const std::deque<Queue>& all() const { return queues_; }
  // The puts that wait are let in, and later ones are refused.
  void close(QueueId id);
  void close_all();

  // A put or a take.
  void add(const ActiveCall& call);
  void on_retired(const ActiveCall& call);
  void keep(CallId take);
  // Its caller has no more use for them. They go back once no call that they feed may yet start.
  void give_back(CallId take);
  void note_fed(CallId take, CallId call);
  void on_end_of(CallId call, bool started) {
    if (!fed_.empty()) settle_fed(call, started);
  }
  // Asking is what accepts the loss.
  std::uint64_t count_lost(QueueId id);

  void on_exit(WorkerId worker, bool host_lost);
  // Has the host's items, and those that it puts from now on, copied to the driver's.
  void on_host_leaving(HostId host);
  void on_host_lost(HostId host);

  // To the puts and takes that are over.
  std::deque<Answer>& answers() { return answers_; }
  [[nodiscard]] bool wants_ticks() const { return waiting_puts_ > 0; }
  void tick(std::uint64_t now);
  [[nodiscard]] std::string explain(const ActiveCall& call) const;

 private:
  struct Loan {
    QueueId queue = 0;
    std::vector<Item> items{};
    std::size_t calls = 0;  // unfinished ones that it feeds
    bool is_given_back = false;
  };

  Queue& at(QueueId id) { return queues_.at(id - 1); }
  void settle_fed(CallId call, bool started);
  void advance(QueueId id);
  bool admit_next(Queue& queue);
  bool serve_next(QueueId id);
  [[nodiscard]] bool is_lost(const Item& item) const;
  void note_lost(QueueId id, std::uint64_t count, const std::string& how);

  CallTable* calls_;
  Registry* registry_;
  UnreadErrors* unread_;
  std::deque<Queue> queues_;
  std::map<CallId, Loan> loans_;
  std::multimap<CallId, CallId> fed_;  // calls, and the takes that feed them
  std::set<HostId> leaving_;
  std::set<HostId> lost_;
  std::deque<Answer> answers_;
  std::size_t waiting_puts_ = 0;
};

}  // namespace shoal::rpc
