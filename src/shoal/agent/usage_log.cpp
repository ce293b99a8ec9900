#include "shoal/agent/usage_log.h"

#include <algorithm>

#include "shoal/base/limits.h"

namespace shoal::agent {
namespace {

struct Use {
  Duration cpu{};
  std::uint64_t resident_bytes = 0;
  std::uint32_t threads = 0;
};

}  // namespace

UsageLog::UsageLog(const std::string& folder, rpc::HostId host, Time now)
    : file_(concat(folder, "/host-", host, ".usage"), limits::kRecordFileBytes, "shoal-usage 1\n"),
      began_(now),
      noted_at_(now),
      next_(now + limits::kCpuSample) {}

void UsageLog::note(const TrackedProcess* driver, const WorkerTable& table, Duration clock_offset, Time now) {
  if (now < next_) return;
  next_ = now + std::min<Duration>((now - began_) / limits::kUsageSamples, limits::kSlowestUsage);

  std::map<std::string, Use> by_mesh;
  std::map<rpc::WorkerId, Duration> before = std::exchange(cpu_, {});
  const auto count = [&](const std::string& mesh, rpc::WorkerId id, const TrackedProcess& process) {
    const auto status = sys::status_of(process.pid());
    Use& use = by_mesh[mesh];
    cpu_[id] = process.sampled_cpu();
    use.cpu += cpu_[id] - before[id];
    use.resident_bytes += status.resident_bytes;
    use.threads += status.threads;
  };
  if (driver != nullptr) count("", rpc::kDriver, *driver);
  for (const auto& [worker, child] : table.present()) {
    if (child.process() != nullptr) count(child.order().mesh, worker, *child.process());
  }

  const double seconds = seconds_in(now - std::exchange(noted_at_, now));
  std::vector<JsonObject> meshes;
  meshes.reserve(by_mesh.size());
  for (const auto& [mesh, use] : by_mesh) {
    meshes.emplace_back()
        .add("name", mesh)
        .add("cores", seconds_in(use.cpu) / seconds)
        .add("resident_bytes", use.resident_bytes)
        .add("threads", use.threads);
  }
  JsonObject line;
  line.add("monotonic_ns", (now.time_since_epoch() + clock_offset).count()).add("meshes", meshes);
  file_.append(line.add("gpus", gpus_.latest()).text() + "\n");
}

}  // namespace shoal::agent
