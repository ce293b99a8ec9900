#include "shoal/rpc/registry.h"

#include <algorithm>

#include "shoal/base/error.h"
#include "shoal/base/ranges.h"
#include "shoal/base/text.h"
#include "shoal/memory/arena_file.h"

namespace shoal::rpc {
namespace {

constexpr std::size_t kLargeRoute = 64;
constexpr std::size_t kRememberedRoutes = 64;

}  // namespace

std::string WorkerInfo::label() const { return concat(mesh, "[", rank, "]"); }

std::string Registry::names_of(const std::set<HostId>& hosts) const {
  const std::string& first = hosts_.at(*hosts.begin());
  if (hosts.size() == 1) return first;
  return concat(first, " and ",
                hosts.size() == 2 ? hosts_.at(*hosts.rbegin()) : concat(hosts.size() - 1, " more hosts"));
}

WorkerInfo& Registry::operator[](WorkerId worker) {
  invariant(knows(worker), "the worker belongs to this run");
  return workers_[worker - 1];
}

WorkerId Registry::add(WorkerInfo info) {
  const auto id = static_cast<WorkerId>(workers_.size() + 1);
  if (id == memory::ArenaFile::kRegions)
    throw Error(concat("a run can start ", id - 1, " workers, and this one has. Start a new run."));
  if (info.origin == kDriver) info.origin = info.latest = id;
  loads_.push_back({.host = info.host});
  workers_on_[info.host].push_back(id);
  workers_.push_back(std::move(info));
  return id;
}

void Registry::refuse(WorkerId worker, std::shared_ptr<const Failure> refusal) {
  (*this)[worker].refusal = std::move(refusal);
  ++refusals_;
  if (!healthy_.empty()) healthy_.clear();
}

WorkerId Registry::put_in_place(WorkerId worker) {
  const WorkerId old = std::exchange((*this)[(*this)[worker].origin].latest, worker);
  if (old == worker) return old;
  ++replacements_;
  if (!healthy_.empty()) healthy_.clear();
  return old;
}

std::shared_ptr<const Route> Registry::resolve(std::shared_ptr<const Route> route) {
  if (route->targets.size() < kLargeRoute) return with_latest(std::move(route));
  if (const Resolution* known = find_in(healthy_, route.get())) return known->latest;
  std::shared_ptr<const Route> resolved = with_latest(route);
  const auto takes_calls = [this](WorkerId worker) { return !(*this)[worker].refusal; };
  if (std::ranges::all_of(resolved->targets, takes_calls, &Target::worker)) {
    if (healthy_.size() >= kRememberedRoutes) healthy_.clear();
    healthy_[route.get()] = {.given = route, .latest = resolved};
    healthy_[resolved.get()] = {.given = resolved, .latest = resolved};
  }
  return resolved;
}

bool Registry::all_take_calls(const Route& route) const {
  const Resolution* known = find_in(healthy_, &route);
  return known != nullptr && known->latest.get() == &route;
}

std::shared_ptr<const Route> Registry::with_latest(std::shared_ptr<const Route> route) {
  const auto is_latest = [this](WorkerId worker) { return latest(worker) == worker; };
  if (replacements_ == 0 || (std::ranges::all_of(route->targets, is_latest, &Target::worker) &&
                             std::ranges::all_of(route->needs, is_latest)))
    return route;
  auto resolved = std::make_shared<Route>(*route);
  for (Target& target : resolved->targets) target.worker = latest(target.worker);
  for (WorkerId& worker : resolved->needs) worker = latest(worker);
  return resolved;
}

void Registry::publish(const std::string& name, std::vector<WorkerId> workers, Blob handle) {
  meshes_[name] = {.workers = std::move(workers), .handle = std::move(handle)};
}

const Registry::Mesh* Registry::judged(const std::string& name) {
  Mesh* mesh = find_in(meshes_, name);
  const std::uint64_t changes = replacements_ + refusals_;
  if (mesh == nullptr || std::exchange(mesh->judged_at, changes) == changes) return mesh;
  const auto info_of = [this](WorkerId id) -> const WorkerInfo& { return (*this)[latest(id)]; };
  mesh->is_whole = std::ranges::all_of(mesh->workers, [&](WorkerId id) { return !info_of(id).refusal; });
  mesh->was_stopped = std::ranges::any_of(mesh->workers, &WorkerInfo::was_stopped, info_of);
  return mesh;
}

bool Registry::is_taken(const std::string& name) {
  const Mesh* mesh = judged(name);
  return mesh != nullptr && mesh->is_whole;
}

Blob Registry::find(const std::string& name) {
  const Mesh* mesh = judged(name);
  return mesh == nullptr || mesh->was_stopped ? Blob() : mesh->handle;
}

void Registry::on(NoteChannel message) {
  const auto known = std::ranges::find(channels_, message.channel, &OpenChannel::name);
  if (known == channels_.end()) {
    if (message.event == NoteChannel::Event::kConnected)
      channels_.push_back({.name = std::move(message.channel), .handle = std::move(message.handle)});
  } else if (message.event == NoteChannel::Event::kClosed) {
    channels_.erase(known);
  } else if (message.event == NoteChannel::Event::kReceived) {
    known->version = std::max(known->version, message.version);
  } else if (message.event == NoteChannel::Event::kFailed) {
    known->failed_series = message.version;
  } else {
    known->was_pushed = true;
    channels_.splice(channels_.end(), channels_, known);
  }
}

const OpenChannel& Registry::channel(const std::string& name) const {
  static const OpenChannel blank{};
  const auto known = std::ranges::find(channels_, name, &OpenChannel::name);
  return known == channels_.end() ? blank : *known;
}

std::uint32_t Registry::pick_group(const Route& route, WorkerId caller) {
  if (route.groups == 1) return 0;
  struct Score {
    bool unhealthy = false;
    bool has_caller = false;
    std::uint32_t load = 0;
    std::uint64_t last_picked = 0;
    auto operator<=>(const Score&) const = default;
  };
  std::vector<Score> scores(route.groups);
  for (const Target& target : route.targets) {
    const WorkerInfo& info = (*this)[target.worker];
    Score& score = scores.at(target.group);
    score.unhealthy = score.unhealthy || info.refusal;
    score.has_caller = score.has_caller || target.worker == caller;
    score.load = std::max(score.load, load_of(target.worker).calls);
    score.last_picked = std::max(score.last_picked, info.last_picked);
  }
  const auto group = static_cast<std::uint32_t>(std::ranges::min_element(scores) - scores.begin());
  ++picks_;
  for (const Target& target : route.targets) {
    if (target.group == group) (*this)[target.worker].last_picked = picks_;
  }
  return group;
}

}  // namespace shoal::rpc
