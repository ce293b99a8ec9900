#include "shoal/agent/gpu_watch.h"

#include <dlfcn.h>

#include <array>
#include <condition_variable>
#include <mutex>

#include "shoal/base/limits.h"
#include "shoal/sys/thread.h"

namespace shoal::agent {
namespace {

// As nvml.h lays them out.
struct Utilization {
  unsigned gpu = 0;
  unsigned memory = 0;
};

struct Memory {
  std::uint64_t total = 0;
  std::uint64_t free = 0;
  std::uint64_t used = 0;
};

template <class... Arguments>
bool succeeds(void* library, const char* function, Arguments... arguments) {
  void* found = ::dlsym(library, function);
  return found != nullptr && reinterpret_cast<int (*)(Arguments...)>(found)(arguments...) == 0;
}

std::vector<JsonObject> ask(void* library) {
  unsigned count = 0;
  succeeds(library, "nvmlDeviceGetCount_v2", &count);
  std::vector<JsonObject> gpus;
  for (unsigned index = 0; index < count; ++index) {
    void* device = nullptr;
    // It fails for a GPU that this process's cgroup may not use.
    if (!succeeds(library, "nvmlDeviceGetHandleByIndex_v2", index, &device)) continue;
    std::array<char, 96> name{};
    Utilization busy;
    Memory memory;
    succeeds(library, "nvmlDeviceGetName", device, name.data(), static_cast<unsigned>(name.size() - 1));
    succeeds(library, "nvmlDeviceGetUtilizationRates", device, &busy);
    succeeds(library, "nvmlDeviceGetMemoryInfo", device, &memory);
    gpus.emplace_back()
        .add("index", index)
        .add("name", std::string_view(name.data()))
        .add("busy", busy.gpu / 100.0)
        .add("used_bytes", memory.used)
        .add("total_bytes", memory.total);
  }
  return gpus;
}

}  // namespace

struct GpuWatch::Shared {
  void run(void* library) {
    if (!succeeds(library, "nvmlInit_v2")) return;
    while (true) {
      std::vector<JsonObject> found = ask(library);
      std::unique_lock lock(mutex);
      gpus = std::move(found);
      if (changed.wait_for(lock, limits::kGpuSample, [this] { return is_over; })) return;
    }
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<JsonObject> gpus;
  bool is_over = false;
};

GpuWatch::GpuWatch() : shared_(std::make_shared<Shared>()) {
  if (void* library = ::dlopen("libnvidia-ml.so.1", RTLD_LAZY))
    sys::start_thread("shoal-gpus", [shared = shared_, library] { shared->run(library); }).detach();
}

GpuWatch::~GpuWatch() {
  const std::scoped_lock lock(shared_->mutex);
  shared_->is_over = true;
  shared_->changed.notify_one();
}

std::vector<JsonObject> GpuWatch::latest() const {
  const std::scoped_lock lock(shared_->mutex);
  return shared_->gpus;
}

}  // namespace shoal::agent
