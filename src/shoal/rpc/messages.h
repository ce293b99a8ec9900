// What callers, the sequencer and workers say to each other. wire/codec.h explains `fields`.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <tuple>
#include <variant>
#include <vector>

#include "shoal/memory/blob.h"

namespace shoal::rpc {

using memory::Blob;
using Blobs = std::vector<Blob>;

// Names a process for the length of a run. Never reused, so it is also the worker's incarnation.
using WorkerId = std::uint32_t;
inline constexpr WorkerId kDriver = 0;

// A host's number in its run.
using HostId = std::uint32_t;
inline constexpr HostId kDriversHost = 0;

// Each counts up from 1 in its run.
using PoolId = std::uint32_t;
using QueueId = std::uint32_t;

// The caller's WorkerId, then that caller's own count.
using CallId = std::uint64_t;
inline constexpr unsigned kCallCountBits = 42;
constexpr WorkerId caller_of(CallId call) { return static_cast<WorkerId>(call >> kCallCountBits); }

// "call 418" from the driver, "call 3.418" from worker 3.
std::string call_name(CallId call);

enum class CallKind : std::uint8_t {
  kMethod,
  kStream,
  kConstructor,
  kGuestConstructor,  // its failure, unlike a constructor's, leaves the workers be
  // A step of a weight channel. It stays in the sequencer until its inputs have come and its caller's earlier
  // calls on its workers have finished. Meanwhile it holds up that caller's later calls, and nobody else's.
  kPush,
  // No worker runs the rest. The last is for the supervisor of the run's pools, which is Python in the
  // driver.
  kPut,
  kTake,
  kRequest,
};

constexpr bool constructs(CallKind kind) {
  return kind == CallKind::kConstructor || kind == CallKind::kGuestConstructor;
}

struct Target {
  WorkerId worker = 0;  // stands for its latest replacement, in all but a constructor
  std::uint32_t group = 0;
  bool answers = true;  // one in each group; the others' results are dropped where they are made
  static auto fields(auto& self) { return std::tie(self.worker, self.group, self.answers); }
};

// What is the same each time a method is called in the same way.
struct Route {
  CallKind kind = CallKind::kMethod;
  std::string method;
  std::vector<Target> targets;
  std::uint32_t groups = 0;
  bool one_group = false;        // only the least busy group runs it
  std::int64_t deadline_ns = 0;  // a worker that takes longer over it is ended; zero for no deadline
  // Of a push whose ranks wait for each other: how many of the first targets are its sources. See
  // BarrierScheduler.
  std::uint32_t sources = 0;
  bool awaits_only_pushes = false;  // a step that touches no actor need not wait for async methods
  bool is_unordered = false;        // a step of a push into a pool, which waits for no call and holds up none
  // Workers that serve the call without being its ranks, as the sources of a snapshot do. If it raises and
  // one of them has died or was restarted, that is the cause.
  std::vector<WorkerId> needs{};
  // Which actor, for a mesh that lives inside another's workers. Zero is a worker's own.
  std::uint32_t guest = 0;
  std::string guest_name{};
  // Either stands in place of targets. With `one_group`, one of the pool's members runs the call, else each.
  PoolId pool = 0;
  QueueId queue = 0;

  [[nodiscard]] bool is_for_one_member() const { return pool != 0 && one_group; }
  static auto fields(auto& self) {
    return std::tie(self.kind, self.method, self.targets, self.groups, self.one_group, self.deadline_ns,
                    self.sources, self.awaits_only_pushes, self.is_unordered, self.needs, self.guest,
                    self.guest_name, self.pool, self.queue);
  }
};

struct Failure {
  enum class Cause : std::uint8_t { kRaised, kDied, kCancelled, kStopped, kOverran, kKeyMoved, kClosed };

  Cause cause = Cause::kRaised;
  std::string text{};     // what happened and where, in a line or two
  std::string details{};  // the traceback
  Blob exception{};
  std::uint32_t rank = 0;
  std::int32_t signal = 0;
  std::int32_t exit_code = 0;
  // Set if this is why that worker takes no more calls. All of them then share one report.
  WorkerId ends_worker = kDriver;
  bool printed = false;
  bool host_lost = false;
  static auto fields(auto& self) {
    return std::tie(self.cause, self.text, self.details, self.exception, self.rank, self.signal,
                    self.exit_code, self.ends_worker, self.printed, self.host_lost);
  }
};

// How a worker's process ended.
struct Exit {
  std::int32_t signal = 0;
  std::int32_t code = 0;
  bool crashed = false;       // by itself or by another's hand, even if it was being stopped
  std::string description{};  // what follows the worker's name in the report of its death
  bool host_lost = false;
  bool hook_failed = false;  // a shutdown hook raised, or did not get to its end
  CallId overran = 0;        // the call for whose deadline it was ended
  static auto fields(auto& self) {
    return std::tie(self.signal, self.code, self.crashed, self.description, self.host_lost, self.hook_failed,
                    self.overran);
  }
};

// From a caller to the sequencer

struct Submit {
  CallId call = 0;
  CallId parent = 0;
  std::shared_ptr<const Route> route{};
  Blob arguments{};
  std::vector<Blobs> pieces{};    // by target, or empty
  std::vector<Blobs> inputs{};    // the results of other calls
  bool fed = true;                // otherwise the inputs follow in a Feed
  std::vector<CallId> sources{};  // the calls that they wait for
  std::int64_t sent_ns = 0;       // on the run's clock
  std::string key{};              // of a pool's call, or empty
  std::uint32_t count = 0;        // of a take
  static auto fields(auto& self) {
    return std::tie(self.route, self.arguments, self.pieces, self.inputs, self.fed, self.sources,
                    self.sent_ns, self.key, self.count);
  }
};

// "step(), call 418".
std::string call_title(std::string_view method, CallId call);

// Also passed on to workers.
struct Feed {
  CallId call = 0;
  std::vector<Blobs> inputs{};
  static auto fields(auto& self) { return std::tie(self.inputs); }
};

// Answered by Failed if it worked, else by CancelRefused. Of a take that was served, it gives the items back.
struct Cancel {
  CallId call = 0;
  bool running = false;  // even if it has started
  static auto fields(auto& self) { return std::tie(self.running); }
};

// A take's items are about to be used. Until then they go back to their queue if the taker dies.
struct KeepItems {
  CallId call = 0;
  CallId unless_dropped = 0;  // the call that they are about to feed, if that is their use
  static auto fields(auto& self) { return std::tie(self.unless_dropped); }
};

struct CloseQueue {
  QueueId queue = 0;
  static auto fields(auto& self) { return std::tie(self.queue); }
};

// Later calls bind it anew.
struct ReleaseKey {
  PoolId pool = 0;
  std::string key{};
  static auto fields(auto& self) { return std::tie(self.pool, self.key); }
};

// Its caller has given up waiting, so the run's end need not wait either.
struct Abandon {
  CallId call = 0;
  bool forgives = false;  // nor does the caller care whether it fails
  static auto fields(auto& self) { return std::tie(self.forgives); }
};

// The user has seen the call's failure.
struct ErrorRead {
  CallId call = 0;
  WorkerId ends_worker = kDriver;  // as in the Failure
  static auto fields(auto& self) { return std::tie(self.ends_worker); }
};

// Keeps the driver's list of weight channels, whichever process connects, pushes or closes them.
struct NoteChannel {
  enum class Event : std::uint8_t { kConnected, kPushed, kReceived, kClosed, kFailed };

  Event event = Event::kConnected;
  std::string channel{};
  std::string handle{};       // of one that was connected
  std::uint64_t version = 0;  // that a target has received, or the series of a push that has failed
  static auto fields(auto& self) { return std::tie(self.event, self.channel, self.handle, self.version); }
};

// Lets a stream make more items; none closes it, or cancels an async method. Passed on to workers, where it
// queues like a call, so that ranks which run a generator together resume it in the same order.
struct Resume {
  CallId call = 0;
  std::uint32_t items = 0;
  static auto fields(auto& self) { return std::tie(self.items); }
};

// These four are answered by Finished with one blob, which is empty if there is nothing to tell.
struct FindMesh {
  CallId call = 0;
  std::string name{};
  static auto fields(auto& self) { return std::tie(self.name); }
};

// The answer is the highest version that any of a channel's targets has received, how many of the run's
// workers have been replaced, and the series of its last snapshot push to fail, with spaces between.
struct FindChannel {
  CallId call = 0;
  std::string channel{};
  static auto fields(auto& self) { return std::tie(self.channel); }
};

struct Explain {
  CallId call = 0;
  CallId about = 0;
  static auto fields(auto& self) { return std::tie(self.about); }
};

// The answer is a number.
struct Count {
  enum class What : std::uint8_t { kMembers, kItems, kLostItems };

  CallId call = 0;
  What what = What::kMembers;
  std::uint32_t of = 0;  // which pool or queue
  static auto fields(auto& self) { return std::tie(self.what, self.of); }
};

// From a worker to the sequencer. A call rank is the worker's place among those who run the call.

struct Returned {
  CallId call = 0;
  std::uint32_t call_rank = 0;
  Blob value{};
  static auto fields(auto& self) { return std::tie(self.call_rank, self.value); }
};

// Of a pool's call: before it is unpacked, and again if the method turns out to be async.
struct Started {
  CallId call = 0;
  bool is_async = false;
  static auto fields(auto& self) { return std::tie(self.is_async); }
};

// An async method has reached its first wait, so the worker can take another call.
struct Suspended {
  CallId call = 0;
  std::uint32_t call_rank = 0;
  static auto fields(auto& self) { return std::tie(self.call_rank); }
};

struct Raised {
  CallId call = 0;
  std::uint32_t call_rank = 0;
  std::string summary{};
  std::string traceback{};
  Blob exception{};
  static auto fields(auto& self) {
    return std::tie(self.call_rank, self.summary, self.traceback, self.exception);
  }
};

// Also passed on to the caller.
struct Yielded {
  CallId call = 0;
  Blob item{};
  static auto fields(auto& self) { return std::tie(self.item); }
};

// The answer to Hold.
struct Vote {
  CallId call = 0;
  bool held = false;
  static auto fields(auto& self) { return std::tie(self.held); }
};

// From the sequencer to a worker

struct Invoke {
  CallId call = 0;
  CallId parent = 0;
  CallKind kind = CallKind::kMethod;
  std::string method{};
  std::uint32_t call_rank = 0;
  bool answers = true;
  bool alone = true;  // no other worker has this call or reads its arguments, as after a restart one may
  bool fed = true;
  std::int64_t deadline_ns = 0;
  std::int64_t sent_ns = 0;
  std::uint32_t guest = 0;
  bool is_pools = false;       // a pool has chosen this worker for it
  bool holds_up_pool = false;  // one of its workers is a member, and gets no pool's call while it blocks
  Blob arguments{};
  Blobs pieces{};
  std::vector<Blobs> inputs{};
  static auto fields(auto& self) {
    return std::tie(self.kind, self.method, self.call_rank, self.answers, self.alone, self.fed,
                    self.deadline_ns, self.sent_ns, self.guest, self.is_pools, self.holds_up_pool,
                    self.arguments, self.pieces, self.inputs);
  }
};

// A cancel asks every rank to Hold the call. If all could, they Drop it; otherwise they Release it.
struct Hold {
  CallId call = 0;
};

struct Drop {
  CallId call = 0;
};

struct Release {
  CallId call = 0;
};

// Queues like a call, and the worker sends it back when it gets to it.
struct Mark {
  CallId call = 0;  // the push that waits for that, or zero if a pool does
};

// Queues behind the calls.
struct Stop {};

// From the sequencer to a caller

struct Finished {
  CallId call = 0;
  Blobs results{};  // by group
  static auto fields(auto& self) { return std::tie(self.results); }
};

struct Failed {
  CallId call = 0;
  Failure failure{};
  bool started = false;  // or may have
  static auto fields(auto& self) { return std::tie(self.failure, self.started); }
};

// More ranks have failed in the same way, so the failure has a new text.
struct FailedAlike {
  CallId call = 0;
  std::string text{};
  static auto fields(auto& self) { return std::tie(self.text); }
};

struct CancelRefused {
  CallId call = 0;
};

using ToSequencer = std::variant<Returned, Submit, Feed, Cancel, Resume, FindMesh, Explain, Raised, Yielded,
                                 Vote, Mark, Abandon, ErrorRead, NoteChannel, FindChannel, Started, Suspended,
                                 KeepItems, CloseQueue, ReleaseKey, Count>;
using FromSequencer = std::variant<Invoke, Feed, Resume, Hold, Drop, Release, Stop, Finished, Failed, Yielded,
                                   CancelRefused, FailedAlike, Mark>;

}  // namespace shoal::rpc
