#include "shoal/rpc/held_starts.h"

#include "shoal/base/ranges.h"

namespace shoal::rpc {

Precondition HeldStarts::Batch::add(WorkerId worker, HostId host) {
  Precondition own{.reason = reason_, .is_held = holds(host)};
  if (const std::vector<WorkerId>* gone = find_in(gone_, host)) own.gone = *gone;
  if (own.is_held) held_[host].push_back(worker);
  return own;
}

std::shared_ptr<HeldStarts::Batch> HeldStarts::begin(const Precondition& precondition, Registry& registry,
                                                     const std::set<WorkerId>& present) {
  auto batch = std::make_shared<Batch>();
  batch->reason_ = precondition.reason;
  for (const WorkerId worker : precondition.gone) {
    const HostId host = registry[worker].host;
    batch->gone_[host].push_back(worker);  // even if it has exited, since its children may not have
    if (!present.contains(worker)) continue;
    ++batch->left_[host];
    waiting_for_[worker].push_back(batch);
  }
  return batch;
}

std::vector<WorkerId> HeldStarts::on_exit(WorkerId worker, HostId host) {
  std::vector<WorkerId> released;
  const auto waiting = waiting_for_.extract(worker);
  if (!waiting) return released;
  for (const std::shared_ptr<Batch>& batch : waiting.mapped()) {
    if (--batch->left_.at(host) > 0) continue;
    batch->left_.erase(host);
    if (batch->left_.size() > 1) continue;
    std::erase_if(batch->held_, [&](const auto& entry) {
      if (batch->holds(entry.first)) return false;
      released.insert(released.end(), entry.second.begin(), entry.second.end());
      return true;
    });
  }
  return released;
}

}  // namespace shoal::rpc
