#include "shoal/rpc/call_inspector.h"

#include "shoal/base/limits.h"
#include "shoal/base/text.h"

namespace shoal::rpc {
namespace {

constexpr std::size_t kNamedGroups = 8;

}  // namespace

const ActiveCall* CallInspector::first_ahead_of(const ActiveCall& call, const Obstacles& obstacles) const {
  if (call.submit.fed) {
    if (!call.is_held() || call.route().targets.empty()) return nullptr;
    const std::optional<CallId> ahead = barriers_->first_ahead_of(call, obstacles);
    return ahead ? calls_->find(*ahead) : nullptr;
  }
  for (const CallId id : call.submit.sources) {
    if (const ActiveCall* ahead = calls_->find(id)) return ahead;
  }
  return nullptr;
}

Backlog CallInspector::backlog(const StopScope& scope) const {
  Backlog backlog;
  for (const CallId id : calls_->awaited(scope)) {
    const ActiveCall& call = calls_->at(id);
    backlog.original += call.number <= scope.horizon ? 1 : 0;
    if (++backlog.calls <= limits::kNamedCalls) backlog.lines.push_back(explain(call));
  }
  return backlog;
}

std::string CallInspector::explain(const ActiveCall& call) const {
  const ActiveCall* root = &call;
  const Obstacles obstacles = barriers_->obstacles();
  while (const ActiveCall* ahead = first_ahead_of(*root, obstacles)) root = ahead;
  std::string cause = explain_own_wait(*root);
  if (root == &call && call.submit.fed && !cause.empty()) return cause;
  const bool is_known = root != &call && !cause.empty();
  if (!call.submit.fed)
    return concat(call.title(), ", is waiting for the result of another call", is_known ? ": " + cause : "");
  return concat(call.title(), ", waits for a weight push to have its turn",
                is_known ? ", after an earlier call: " + cause : "");
}

std::string CallInspector::explain_own_wait(const ActiveCall& call) const {
  if (!call.is_held()) return explain_ranks(call);
  if (call.is_pools()) return pools_->explain(call);
  if (call.is_at_queue()) return queues_->explain(call);
  if (call.kind() != CallKind::kRequest) return "";
  return concat(call.title(), ", waits for members of pool '", (*pools_)[call.route().pool].name,
                "' to start or to finish their calls");
}

std::string CallInspector::explain_wait_for_async_calls(const ActiveCall& push) const {
  const std::vector<CallId> ahead = barriers_->calls_ahead_of(push);
  const auto is_async = [this](CallId id) { return calls_->at(id).is_async; };
  if (ahead.empty() || !std::ranges::all_of(ahead, is_async)) return "";
  return concat(push.title(), ", has waited ", time_span(limits::kQuietWait), " for ", ahead.size(),
                " open async call", ahead.size() > 1 ? "s" : "", ", such as ",
                calls_->at(ahead.front()).title(),
                ". A push into a mesh comes after its caller's earlier calls. To push while they run, "
                "make the target a pool with mesh.pool().");
}

std::string CallInspector::explain_ranks(const ActiveCall& call) const {
  // Streams are passed over, since they may only be waiting for their reader.
  std::unordered_map<WorkerId, const ActiveCall*> oldest_on;
  for (const ActiveCall& other : calls_->all()) {
    if (other.place >= call.place || other.kind() == CallKind::kStream) continue;
    for (const WorkerId worker : other.missing()) {
      const ActiveCall*& oldest = oldest_on[worker];
      if (oldest == nullptr || other.place < oldest->place) oldest = &other;
    }
  }
  struct Group {
    const ActiveCall* oldest = nullptr;
    std::vector<std::uint32_t> ranks{};
    std::set<HostId> hosts{};
  };
  std::map<std::pair<std::optional<std::uint64_t>, std::string_view>, Group> groups;  // by place and mesh
  for (const WorkerId worker : call.missing()) {
    const ActiveCall* oldest = oldest_on[worker];
    const WorkerInfo& info = (*registry_)[worker];
    Group& group = groups[{oldest != nullptr ? std::optional(oldest->place) : std::nullopt, info.mesh}];
    group.oldest = oldest;
    group.ranks.push_back(info.rank);
    group.hosts.insert(info.host);
  }
  std::string text = concat(call.title(), ", lacks ", call.remaining, " of ", call.ranks.size(), " ranks");
  std::size_t left = call.remaining;
  for (auto& [key, group] : groups | std::views::take(kNamedGroups)) {
    std::ranges::sort(group.ranks);
    text += concat("\n  ", key.second, "[", rank_list(group.ranks), "] on ", registry_->names_of(group.hosts),
                   ": ", group.oldest == nullptr ? "running it" : "still at " + group.oldest->title());
    left -= group.ranks.size();
  }
  return groups.size() > kNamedGroups ? concat(text, "\n  and ", left, " more, at later calls") : text;
}

}  // namespace shoal::rpc
