// Stands in for a worker whose actor is benchmarks.scale.actor.Rank: the core's own Worker, with no Python
// and one thread. As a role's `wrapper` it is given the real worker's command, of which it reads the last two
// words.
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <bit>
#include <csignal>
#include <cstdlib>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/recorder/signals.h"
#include "shoal/rpc/worker.h"

// The Worker's background thread is never started, since the machine would run out of process ids. Nothing
// here cancels or awaits, so the main thread is enough. The linker gives this its name.
// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming)
extern "C" int __wrap_pthread_create(pthread_t* thread, const void* /*options*/, void* /*body*/,
                                     void* /*data*/) {
  *thread = ::pthread_self();
  return 0;
}

namespace shoal {
namespace {

constexpr int kModelFrames = 24;

int stack_file = -1;
std::atomic<const std::string*> current_stacks = nullptr;

std::string variable(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): there is one thread
  if (value == nullptr) throw Error(concat(name, " is not set"));
  return value;
}

std::string frame(std::string_view file, int line, std::string_view function) {
  return concat("  File \"", file, "\", line ", line, " in ", function, "\n");
}

// As a trainer's are written: two threads that wait, and the main one.
std::string stacks_with(const std::string& frames) {
  const std::string waiting = concat(frame("/usr/lib/python3.11/threading.py", 327, "wait"),
                                     frame("/usr/lib/python3.11/queue.py", 171, "get"),
                                     frame("/usr/lib/python3.11/threading.py", 982, "run"),
                                     frame("/usr/lib/python3.11/threading.py", 1002, "_bootstrap"));
  return concat("Thread 0x00007f0000000002 (most recent call first):\n", waiting,
                "\nThread 0x00007f0000000001 (most recent call first):\n", waiting,
                "\nCurrent thread 0x00007f0000000000 (most recent call first):\n", frames,
                recorder::kLacksGil, "\n", recorder::kRunsPython, "\n");
}

std::string frames_of_step(bool is_straggler) {
  const std::string torch = "/opt/venv/lib/python3.11/site-packages/torch/";
  std::string frames = is_straggler ? frame("/job/data.py", 88, "read_shard")
                                    : frame(torch + "distributed/distributed_c10d.py", 2810, "all_reduce");
  for (int depth = 0; depth < kModelFrames; ++depth) {
    frames += depth % 3 == 2 ? frame("/job/model.py", 100 + depth, "forward")
                             : frame(torch + "nn/modules/module.py", 1750 + (depth % 3), "_call_impl");
  }
  return frames + frame("/job/train.py", 41, "hang");
}

void write_stacks(int /*signal*/) {
  const int interrupted = errno;
  const std::string& text = *current_stacks.load();
  [[maybe_unused]] const ssize_t written = ::write(stack_file, text.data(), text.size());
  errno = interrupted;
}

// These give the bytes that a real worker's pickler does.
std::string pickled(double number) {
  std::string bytes = "G";
  const auto bits = std::bit_cast<std::uint64_t>(number);
  for (int shift = 56; shift >= 0; shift -= 8) bytes.push_back(static_cast<char>(bits >> shift));
  return bytes;
}

std::string pickled(std::string_view text) {
  return concat("\x8c", std::string(1, static_cast<char>(text.size())), text, "\x94");
}

memory::Blob whole_pickle(const std::string& value) {
  const auto length = std::bit_cast<std::array<char, 8>>(std::uint64_t{value.size() + 1});
  return memory::Blob(concat("\x80\x05\x95", std::string_view(length.data(), length.size()), value, "."));
}

class Rank {
 public:
  explicit Rank(rpc::Identity self) : worker_(rpc::Worker::inherit(self, limits::kRegionBytes)) {
    stack_file = worker_->stack_file().get();
    current_stacks.store(&idle_stacks_);
    static_cast<void>(std::signal(recorder::stack_signal(), write_stacks));
  }

  [[noreturn]] void serve() {
    while (true) {
      const auto work = worker_->take_work();
      if (!work) {
        worker_->wait_for_work(kNever);
      } else if (work->kind == rpc::WorkItem::Kind::kStop) {
        worker_->enter(recorder::Phase::kExiting);
        worker_->close();
        std::_Exit(0);  // the Worker would wait for its thread
      } else {
        worker_->send_result(*work->task, run(work->task->invoke));
      }
    }
  }

 private:
  memory::Blob run(rpc::Invoke& call) {
    const std::size_t argument_bytes = std::exchange(call.arguments, {}).size();
    if (call.method == "same") return whole_pickle(pickled(0.5));
    if (call.method == "own") return whole_pickle(pickled(rank_ + 0.5));
    if (call.method == "figures")
      return whole_pickle(
          concat("(", pickled("loss"), pickled(rank_ + 0.5), pickled("norm"), pickled(0.5), "d"));
    if (call.method == "take") return whole_pickle(argument_bytes > limits::kInlineBytes ? "\x88" : "\x89");
    if (call.method == "talk")
      sys::write_all(STDOUT_FILENO, "The step is done, and its batch has been handed on.\n");
    if (call.method == "hang") hang();
    return {};
  }

  void hang() {
    const std::string stacks = stacks_with(frames_of_step(rank_ == std::stoi(variable("STRAGGLER"))));
    current_stacks.store(&stacks);
    const sys::Fd lock(sys::check(::open(variable("HANG_LOCK").c_str(), O_RDONLY), "open the lock"));
    sys::check(::flock(lock.get(), LOCK_SH), "wait for the lock");
    current_stacks.store(&idle_stacks_);
  }

  std::unique_ptr<rpc::Worker> worker_;
  int rank_ = std::stoi(variable("RANK"));
  std::string idle_stacks_ = stacks_with("");
};

}  // namespace
}  // namespace shoal

int main(int argc, char** argv) {
  const auto id = [argv](int index) { return static_cast<shoal::rpc::WorkerId>(std::stoul(argv[index])); };
  shoal::Rank({.id = id(argc - 2), .origin = id(argc - 1)}).serve();
}
