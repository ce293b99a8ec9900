#pragma once

#include <cstdint>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "shoal/base/ranges.h"
#include "shoal/rpc/messages.h"

namespace shoal::rpc {

struct WorkerInfo {
  std::string mesh;
  std::uint32_t rank = 0;
  WorkerId origin = kDriver;  // the first worker in its place; add() fills it in for that one
  WorkerId latest = kDriver;  // of an origin: who is in its place now
  std::uint64_t last_picked = 0;
  // Why it takes no more calls, as given to refuse(). Null while it does.
  std::shared_ptr<const Failure> refusal{};
  HostId host = kDriversHost;
  bool is_built = false;  // its constructor has returned
  bool has_exited = false;

  [[nodiscard]] std::string label() const;
  [[nodiscard]] bool was_stopped() const { return refusal && refusal->cause == Failure::Cause::kStopped; }
};

// All that a call touches of each of its workers, kept apart so that a large one finds it in few cache lines.
struct WorkerLoad {
  std::uint32_t calls = 0;     // unfinished
  std::uint32_t blocking = 0;  // those of them that keep it from starting another
  HostId host = kDriversHost;
};

struct OpenChannel {
  std::string name;
  std::string handle;
  bool was_pushed = false;
  std::uint64_t version = 0;
  std::uint64_t failed_series = 0;
};

// A run's hosts, workers, meshes and weight channels, as the sequencer knows them.
class Registry {
 public:
  void add_host(HostId host, std::string name) { hosts_[host] = std::move(name); }
  // "a", "a and b", or "a and 2 more hosts".
  [[nodiscard]] std::string names_of(const std::set<HostId>& hosts) const;

  WorkerInfo& operator[](WorkerId worker);
  // The worker must be known.
  WorkerLoad& load_of(WorkerId worker) { return loads_[worker - 1]; }
  [[nodiscard]] bool knows(WorkerId worker) const { return worker != kDriver && worker <= workers_.size(); }
  // Ids count up from 1.
  WorkerId add(WorkerInfo info);
  // With those that have exited.
  std::vector<WorkerId> workers_on(HostId host) { return workers_on_[host]; }

  void refuse(WorkerId worker, std::shared_ptr<const Failure> refusal);

  // Calls go to it from now on. Returns who had its place.
  WorkerId put_in_place(WorkerId worker);
  // It rises at that very moment, so whoever sees one count twice has reached the same workers between.
  [[nodiscard]] std::uint64_t replacements() const { return replacements_; }
  // Who is in this worker's place now.
  WorkerId latest(WorkerId worker) { return (*this)[(*this)[worker].origin].latest; }
  // The route, with the latest worker in each place.
  std::shared_ptr<const Route> resolve(std::shared_ptr<const Route> route);
  // Of a large route, these save a walk over its workers at each call. False may also mean that it is not
  // known.
  [[nodiscard]] bool has_resolved(const Route& route) const { return find_in(healthy_, &route) != nullptr; }
  [[nodiscard]] bool all_take_calls(const Route& route) const;

  // The handle is what find() gives back. A name is free again once its mesh has lost a worker.
  void publish(const std::string& name, std::vector<WorkerId> workers, Blob handle);
  void withdraw(const std::string& name) { meshes_.erase(name); }
  bool is_taken(const std::string& name);
  // Empty if there is no such mesh, or it was stopped.
  Blob find(const std::string& name);

  void on(NoteChannel message);
  // A blank one if it is not open.
  [[nodiscard]] const OpenChannel& channel(const std::string& name) const;
  // The latest to be pushed comes last.
  [[nodiscard]] const std::list<OpenChannel>& channels() const { return channels_; }

  // The group that should run a call which needs only one: first of all a healthy one, then one without
  // the caller, then the least busy, then the one that has waited longest.
  std::uint32_t pick_group(const Route& route, WorkerId caller);

 private:
  struct Mesh {
    std::vector<WorkerId> workers;
    Blob handle;
    // As of so many changes, since each worker of a large run may look a mesh up.
    std::optional<std::uint64_t> judged_at{};
    bool is_whole = false;
    bool was_stopped = false;
  };

  struct Resolution {
    std::shared_ptr<const Route> given;
    std::shared_ptr<const Route> latest;
  };

  std::shared_ptr<const Route> with_latest(std::shared_ptr<const Route> route);
  // Null if there is none.
  const Mesh* judged(const std::string& name);

  std::unordered_map<HostId, std::string> hosts_;
  std::vector<WorkerInfo> workers_;
  std::vector<WorkerLoad> loads_;
  // Large routes whose latest workers all take calls, until any worker is replaced or refuses them.
  std::unordered_map<const Route*, Resolution> healthy_;
  std::unordered_map<HostId, std::vector<WorkerId>> workers_on_;
  std::unordered_map<std::string, Mesh> meshes_;
  std::list<OpenChannel> channels_;
  std::uint64_t picks_ = 0;
  std::uint64_t replacements_ = 0;
  std::uint64_t refusals_ = 0;
};

}  // namespace shoal::rpc
