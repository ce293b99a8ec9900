// The worker program of run_test.cpp. Arguments and results are plain text.
#include <spawn.h>
#include <unistd.h>

#include <array>
#include <map>
#include <sstream>

#include "blobs.h"
#include "routes.h"
#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/rpc/worker.h"

namespace shoal::test {
namespace {

class Actor {
 public:
  explicit Actor(rpc::Identity self) : worker_(rpc::Worker::inherit(self, limits::kRegionBytes)) {}

  void serve() {
    while (true) {
      const auto work = worker_->take_work();
      if (!work) {
        worker_->wait_for_work(kNever);
      } else if (work->kind == rpc::WorkItem::Kind::kStop) {
        worker_->close();
        return;
      } else if (work->task->invoke.kind == rpc::CallKind::kStream) {
        count(*work);
      } else {
        answer(*work->task);
      }
    }
  }

 private:
  void answer(const rpc::Task& task) {
    try {
      worker_->send_result(task, blob_of(worker_->allocator(), run(task.invoke)));
    } catch (const Error& error) {
      worker_->send_error(task, error.what(), error.what(), {});
    }
  }

  std::string run(const rpc::Invoke& call) {
    if (call.method == "note") {
      notes_ += concat(call.call, " ");
      return "";
    }
    std::string argument = text_of(call.arguments);
    if (call.method == "notes") return notes_;
    if (call.method == "echo") return argument;
    if (call.method == "pid") return std::to_string(::getpid());
    if (call.method == "read") return sys::read_file(argument).value_or("");
    if (call.method == "last_input") return text_of(call.inputs.at(0).back());
    if (call.method == "forward") return forward(argument);
    if (call.method == "start_daemon") return std::to_string(start_daemon());
    throw Error("no method " + call.method);
  }

  // "METHOD ARGUMENT WORKER...". Returns the results, joined.
  std::string forward(const std::string& order) {
    std::istringstream words(order);
    std::string method;
    std::string argument;
    Workers workers;
    words >> method >> argument;
    for (rpc::WorkerId worker = 0; words >> worker;) workers.push_back(worker);
    rpc::Request request{.route = std::make_shared<rpc::Route>(route_to(workers, method)),
                         .arguments = blob_of(worker_->allocator(), argument)};
    const auto call = worker_->caller().try_submit(request);
    while (!call->done()) worker_->caller().wait(*call, kNever);
    if (call->report()) throw Error(call->report()->failure().text);
    std::string joined;
    for (const memory::Blob& result : call->results()) joined += text_of(result);
    return joined;
  }

  // A session of its own puts it beyond a kill of this worker's process group.
  static pid_t start_daemon() {
    posix_spawnattr_t attributes{};
    ::posix_spawnattr_init(&attributes);
    ::posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSID);
    std::string program = "/bin/sleep";
    std::string seconds = "300";
    const std::array<char*, 3> arguments{program.data(), seconds.data(), nullptr};
    pid_t pid = 0;
    const int failure = ::posix_spawn(&pid, program.c_str(), nullptr, &attributes, arguments.data(), environ);
    ::posix_spawnattr_destroy(&attributes);
    if (failure != 0) throw Error("could not start " + program);
    return pid;
  }

  // Every stream counts up until it is closed, and then returns how far it got.
  void count(const rpc::WorkItem& work) {
    std::size_t& next = counts_[work.task->invoke.call];
    for (std::uint32_t item = 0; item < work.items; ++item) {
      worker_->send_item(*work.task, memory::Blob(std::to_string(next++)));
    }
    if (work.kind == rpc::WorkItem::Kind::kClose)
      worker_->send_result(*work.task, memory::Blob(concat(next)));
  }

  std::unique_ptr<rpc::Worker> worker_;
  std::string notes_;
  std::map<rpc::CallId, std::size_t> counts_;
};

}  // namespace
}  // namespace shoal::test

int main(int argc, char** argv) {
  const auto id = [argv](int index) { return static_cast<shoal::rpc::WorkerId>(std::stoul(argv[index])); };
  shoal::test::Actor({.id = id(argc - 2), .origin = id(argc - 1)}).serve();
}
