#pragma once

#include <deque>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <set>

#include "shoal/rpc/barrier_scheduler.h"
#include "shoal/rpc/registry.h"

namespace shoal::rpc {

// Decides which member of a pool runs which call, and when. The sequencer carries that out.
//
// A call waits here until a member has room: none of its workers is in a call that blocks, and it runs fewer
// than the pool's limit. So a member has at most one call that it has not started, and can hold up no other.
class PoolScheduler {
 public:
  using Line = std::map<std::uint64_t, CallId>;  // calls that wait, by their numbers

  // Which calls the supervisor lets a member have. Its own are those that no other member could take.
  enum class Admission : std::uint8_t { kNone, kOwnCalls, kAll };

  // One set of workers. Its replacement is another member with the same index.
  struct Member {
    PoolId pool = 0;
    std::uint32_t index = 0;
    std::vector<Target> ranks{};
    Line waiting{};                      // for it alone, because of their keys
    std::vector<CallId> calls_to_all{};  // some of which may be over
    std::size_t running = 0;
    CallId last_call = 0;
    std::uint64_t last_picked = 0;
    std::uint64_t last_number = UINT64_MAX;    // of the calls that it serves, once it is leaving
    std::shared_ptr<const Failure> refusal{};  // the first of its workers'
    bool is_ready = false;                     // its constructors have returned
    bool is_admitted = false;                  // by the supervisor, for all calls
    bool takes_own_calls = false;              // though it is not
    bool was_admitted = false;
    bool was_free = true;       // at any time since it was last admitted
    bool is_owed_call = false;  // even while it is busy
    bool is_leaving = false;
    bool is_gone = false;
    std::optional<std::tuple<std::size_t, std::uint64_t, std::uint32_t>> listed_as{};  // if it has room
  };

  struct Key {
    std::string name{};
    std::shared_ptr<Member> member{};
    std::size_t calls = 0;  // that it has had there; with none, nothing is lost with the member
  };

  struct Pool {
    std::string name{};
    std::size_t limit = 0;
    std::map<std::uint32_t, std::shared_ptr<Member>> members{};
    Line waiting{};
    // The least busy first, and of those the one that has waited longest.
    std::set<std::tuple<std::size_t, std::uint64_t, std::uint32_t>> with_room{};
    std::set<std::uint32_t> with_own_calls{};  // those of them that calls wait for
    std::unordered_map<std::string, std::shared_ptr<Key>> keys{};
    std::set<std::string> async_methods{};  // as far as is known
    std::set<std::string> plain_methods{};  // the same
    std::size_t size = 0;                   // that it is meant to have
    std::uint64_t finished = 0;
    std::uint64_t lost_members = 0;
    std::set<WorkerId> origins{};      // of the workers that have been its members
    std::optional<Failure> refusal{};  // once it is closed
  };

  // What the sequencer is to do next.
  struct Order {
    enum class Kind : std::uint8_t { kDispatch, kRefuse, kRecall, kKill, kStop };

    Kind kind = Kind::kDispatch;
    CallId call = 0;
    std::shared_ptr<Member> member{};
    std::shared_ptr<const Failure> failure{};
  };

  PoolScheduler(const CallTable& calls, Registry& registry, const BarrierScheduler& barriers, Outbox& outbox)
      : calls_(&calls), registry_(&registry), barriers_(&barriers), outbox_(&outbox) {}

  // For the supervisor.

  // No `limit` means any number of async calls.
  PoolId open(std::string name, std::size_t limit);
  void set_size(PoolId id, std::size_t size) { at(id).size = size; }
  // Its workers' constructor has been submitted. Unless it `is_admitted`, it gets no call until it is.
  void add_member(PoolId id, std::uint32_t index, std::vector<Target> ranks, bool is_admitted);
  void admit(PoolId id, std::uint32_t index, Admission admission);
  // As far as is known.
  [[nodiscard]] bool is_in_plain_call(PoolId id, std::uint32_t index) const;
  void kill_member(PoolId id, std::uint32_t index, const std::string& reason);
  // It finishes its calls, and is then stopped.
  void remove_member(PoolId id, std::uint32_t index);
  // Its workers are members no longer.
  void close(PoolId id, Failure refusal);

  // For the sequencer.

  [[nodiscard]] bool knows(PoolId id) const { return id > 0 && id <= pools_.size(); }
  [[nodiscard]] const Pool& operator[](PoolId id) const { return pools_.at(id - 1); }
  [[nodiscard]] const std::deque<Pool>& all() const { return pools_; }
  // Null if it is in no pool.
  [[nodiscard]] Member* member_of(WorkerId worker) const {
    return worker < lowest_ || worker > highest_ ? nullptr : find_member(worker);
  }
  // The member that a waiting call's key binds it to, or null.
  [[nodiscard]] const Member* holder_of_key(const ActiveCall& call) const;
  // The route, with each living member as a group.
  [[nodiscard]] std::shared_ptr<const Route> to_each_member(const Route& route) const;

  void add(const ActiveCall& call);
  // A member that leaves finishes this first, even if it has yet to start.
  void add_call_to_all(const ActiveCall& call);
  void on_fed(const ActiveCall& call);
  // Its member never started it.
  void take_back(const ActiveCall& call);
  void on_async(const ActiveCall& call) { at(call.route().pool).async_methods.insert(call.route().method); }
  void on_cancelled(const ActiveCall& call);
  void on_retired(const ActiveCall& call);
  void release_key(PoolId id, const std::string& key) { at(id).keys.erase(key); }
  // After anything that bears on whether the worker can take a call.
  void on_change(WorkerId worker) {
    if (Member* member = member_of(worker)) update(*member);
  }

  [[nodiscard]] bool has_news() const { return !orders_.empty() || !changed_.empty(); }
  std::optional<Order> next_order();
  // True while a reply may let another call go.
  [[nodiscard]] bool has_waiting() const { return tickets_.size() > running_; }
  [[nodiscard]] bool wants_ticks() const { return !tickets_.empty() || in_flux_; }
  void tick(std::uint64_t now);
  [[nodiscard]] std::string explain(const ActiveCall& call) const;

 private:
  [[nodiscard]] Member* find_member(WorkerId worker) const;
  // A call, from its submission until it is retired.
  struct Ticket {
    std::shared_ptr<Key> key{};
    std::shared_ptr<Member> member{};  // once it has one
    Line* line = nullptr;              // until then, if its inputs have come
    std::uint64_t since = 0;           // the tick at which it got its member, or was cancelled
    unsigned recalls = 0;
    bool is_cancelled = false;
  };

  Pool& at(PoolId id) { return pools_.at(id - 1); }
  void forget_finished(std::vector<CallId>& calls) const;
  [[nodiscard]] bool has_call_to_all(const Member& member) const;
  [[nodiscard]] bool is_free(const Member& member) const;
  [[nodiscard]] bool has_room(const Member& member) const;
  void update(Member& member);
  void follow_workers(Member& member);
  void forget(Member& member);
  void line_up(const ActiveCall& call, Ticket& ticket);
  static void leave_line(const ActiveCall& call, Ticket& ticket);
  void leave_member(Ticket& ticket);
  void refuse(CallId call, Failure failure);
  // False if no call can go.
  bool place_next(Pool& pool);
  void bind(const ActiveCall& call, Ticket& ticket, const std::shared_ptr<Member>& member);
  void look_at_last_call(const std::shared_ptr<Member>& member);
  void kill(const std::shared_ptr<Member>& member, const std::string& reason);
  [[nodiscard]] std::string label_of(const Member& member) const;

  const CallTable* calls_;
  Registry* registry_;
  const BarrierScheduler* barriers_;
  Outbox* outbox_;
  std::deque<Pool> pools_;
  std::unordered_map<WorkerId, std::shared_ptr<Member>> members_;
  // Of all that have been among those. A large mesh mostly lies outside them.
  WorkerId lowest_ = std::numeric_limits<WorkerId>::max();
  WorkerId highest_ = 0;
  std::unordered_map<CallId, Ticket> tickets_;
  std::size_t running_ = 0;
  std::vector<PoolId> changed_;  // in which a call may be able to go
  std::deque<Order> orders_;
  std::uint64_t picks_ = 0;
  std::uint64_t now_ = 0;
  bool in_flux_ = false;  // a member may be starting or leaving
};

}  // namespace shoal::rpc
