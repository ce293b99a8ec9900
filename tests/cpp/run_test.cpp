// Whole runs: a Driver in this process, the real agent, and test_worker.cpp as the workers.
#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>
#include <iterator>
#include <sstream>
#include <thread>

#include "routes.h"
#include "shoal/base/text.h"
#include "shoal/recorder/drain.h"
#include "shoal/rpc/driver.h"
#include "support.h"

namespace shoal::test {
namespace {

using memory::Blob;
using rpc::CallId;
using rpc::WorkerId;
using CallPtr = std::shared_ptr<rpc::Call>;
using Cause = rpc::Failure::Cause;
using Texts = std::vector<std::string>;

// The core's waits may end early, as after a signal.
template <class Wait>
void until(const Wait& wait) {
  for (const Time deadline = patience(); !wait(deadline);) {
    if (Clock::now() >= deadline) throw std::runtime_error("a wait never ended");
  }
}

sys::Command command_of(Texts arguments) {
  sys::Command command{.arguments = std::move(arguments), .environment = {}, .directory = "/"};
  for (char** variable = environ; *variable != nullptr; ++variable)
    command.environment.emplace_back(*variable);
  return command;
}

bool is_running(pid_t pid) { return ::kill(pid, 0) == 0; }

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

struct RunTest : testing::Test {
  // A call that has started, and ends when `pipe` is closed.
  struct Blocked {
    CallPtr call;
    sys::Fd pipe;
  };

  RunTest() {
    std::array<int, 2> ends{};
    sys::check(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()), "make a socket pair");
    sys::Fd ours(ends[0]);
    const sys::Fd theirs(ends[1]);
    agent =
        sys::start_process(command_of({AGENT_PROGRAM, concat(sys::kFirstInheritedFd), concat(::getpid())}),
                           std::array{theirs.get()});
    driver = std::make_unique<rpc::Driver>(
        std::move(ours), recorder::Recorder::create_stack_file(),
        rpc::Driver::Options{.host = "host", .agent = {.folder = folder.path()}});
  }

  // An orderly stop lets the workers' own leak checks run.
  void TearDown() override {
    if (agent == 0) return;
    const Workers workers = driver->workers();
    driver->stop(workers);
    until([&](Time deadline) { return driver->wait_until_gone(workers, deadline); });
    EXPECT_EQ(close(), 0);
  }

  // Returns the agent's wait status.
  int close() {
    driver->close();
    int status = -1;
    ::waitpid(std::exchange(agent, 0), &status, 0);
    return status;
  }

  Workers spawn(std::size_t size, const std::string& mesh = "mesh") const {
    return driver->spawn(mesh, std::vector(size, rpc::Launch{command_of({WORKER_PROGRAM})}));
  }

  rpc::Request request_of(rpc::Route route, const std::string& argument = "") const {
    return {.route = std::make_shared<rpc::Route>(std::move(route)),
            .arguments = blob_of(driver->allocator(), argument)};
  }

  CallPtr submit(const Workers& workers, const std::string& method, const std::string& argument = "",
                 std::vector<CallPtr> inputs = {}) const {
    rpc::Request request = request_of(route_to(workers, method), argument);
    request.inputs = std::move(inputs);
    return caller().try_submit(request);
  }

  void finish(const CallPtr& call) const {
    until([&](Time deadline) { return caller().wait(*call, deadline); });
  }

  Texts results(const CallPtr& call) const {
    finish(call);
    if (call->report()) throw std::runtime_error(call->report()->failure().text);
    Texts texts;
    for (const Blob& result : call->results()) texts.push_back(text_of(result));
    return texts;
  }

  rpc::Failure failure(const CallPtr& call) const {
    finish(call);
    if (!call->report()) throw std::runtime_error("the call did not fail");
    return call->report()->failure();
  }

  bool cancel(const CallPtr& call) const {
    caller().begin_cancel(*call, false);
    until([&](Time deadline) { return caller().wait_for_cancel(*call, deadline); });
    return call->done() && call->report() && call->report()->cause() == Cause::kCancelled;
  }

  // Opening a named pipe waits for its reader, so this returns once the worker is inside the call.
  Blocked block(WorkerId worker) const {
    const std::string path = folder / concat("pipe-", worker);
    sys::check(::mkfifo(path.c_str(), 0600), "make a pipe");
    CallPtr call = submit({worker}, "read", path);
    return {.call = std::move(call), .pipe = sys::Fd(::open(path.c_str(), O_WRONLY | O_CLOEXEC))};
  }

  pid_t pid_of(WorkerId worker) const { return std::stoi(results(submit({worker}, "pid")).at(0)); }

  // The "note" calls that the worker has run, in order.
  std::vector<CallId> notes(WorkerId worker) const {
    std::istringstream text(results(submit({worker}, "notes")).at(0));
    return {std::istream_iterator<CallId>(text), {}};
  }

  rpc::Caller& caller() const { return driver->caller(); }

  std::ptrdiff_t descriptors_before = open_descriptors();
  TempFolder folder;
  std::string large = std::string(kLarge, 'x') + "!";
  pid_t agent = 0;
  std::unique_ptr<rpc::Driver> driver;
};

TEST_F(RunTest, SmallAndLargeValuesGoThereAndBack) {
  const Workers workers = spawn(2);
  for (const std::string& text : {std::string(), std::string(limits::kInlineBytes, 'a'), large}) {
    EXPECT_TRUE(results(submit(workers, "echo", text)) == Texts(2, text)) << text.size();
  }
}

TEST_F(RunTest, CallsThatOverflowTheLinksBothWaysAllArrive) {
  const Workers workers = spawn(1);
  const std::string filler(limits::kRingBytes / 16, 'a');
  std::vector<CallPtr> calls(300);
  for (std::size_t i = 0; i < calls.size(); ++i) calls[i] = submit(workers, "echo", concat(i, filler));
  finish(calls.back());
  for (std::size_t i = 0; i < calls.size(); ++i) ASSERT_TRUE(results(calls[i]) == Texts{concat(i, filler)});
}

TEST_F(RunTest, RacingThreadsAndWorkersGiveOverlappingRanksOneOrder) {
  constexpr std::size_t kRounds = 150;
  const Workers all = spawn(4);
  std::deque<std::jthread> threads;
  for (const Workers& workers : {Workers{1, 2}, Workers{2, 1}, Workers{1, 2, 3}, Workers{3, 2, 1}}) {
    threads.emplace_back([this, workers] {
      Random random(workers.size() + workers[0]);
      for (std::size_t round = 0; round < kRounds; ++round) {
        const CallPtr call = submit(workers, "note");
        if (random.one_in(2)) results(call);
      }
    });
  }
  for (std::size_t round = 0; round < kRounds; ++round) results(submit({all[3]}, "forward", "note - 1 2"));
  threads.clear();
  const std::vector<CallId> first = notes(1);
  EXPECT_EQ(first.size(), 5 * kRounds);
  EXPECT_EQ(notes(2), first);
}

TEST_F(RunTest, RacingCancelsTakeEffectOnAllRanksOrNone) {
  const Workers workers = spawn(3);
  results(submit(workers, "echo"));
  std::array<std::vector<CallId>, 3> kept;
  std::deque<std::jthread> threads;
  for (std::vector<CallId>& own : kept) {
    threads.emplace_back([&] {
      for (int round = 0; round < 100; ++round) {
        submit(workers, "echo", large);
        if (const CallPtr call = submit(workers, "note"); !cancel(call)) own.push_back(call->id());
      }
    });
  }
  threads.clear();
  std::vector<CallId> expected;
  for (const std::vector<CallId>& own : kept) expected.insert(expected.end(), own.begin(), own.end());
  std::ranges::sort(expected);
  for (const WorkerId worker : workers) EXPECT_EQ(notes(worker), expected);
}

TEST_F(RunTest, BusyWorkersStillVoteOnACancel) {
  const Workers workers = spawn(2);
  std::array blocked{block(1), block(2)};
  EXPECT_TRUE(cancel(submit(workers, "note")));
  EXPECT_FALSE(cancel(blocked[0].call));
  blocked = {};
  for (const WorkerId worker : workers) EXPECT_TRUE(notes(worker).empty());
}

TEST_F(RunTest, AWorkerCallsOthersWhileNoDriverThreadWaits) {
  spawn(2);
  const std::string path = folder / "pipe";
  ASSERT_EQ(::mkfifo(path.c_str(), 0600), 0);
  const CallPtr call = submit({1}, "forward", concat("read ", path, " 2"));
  std::ofstream(path) << large;
  EXPECT_TRUE(results(call) == Texts{large});
}

TEST_F(RunTest, AWorkersCallCarriesLargeValuesAndErrors) {
  spawn(3);
  EXPECT_TRUE(results(submit({1}, "forward", concat("echo ", large, " 2 3"))) == Texts{large + large});
  EXPECT_TRUE(has(failure(submit({1}, "forward", "absent - 2")).details, "failed in absent(), call 1.2"));
}

TEST_F(RunTest, AResultFeedsTheNextCallAndAWatcherHearsOfIt) {
  spawn(2);
  Blocked blocked = block(1);
  const CallPtr last = submit({2}, "last_input", "", {submit({1}, "echo", large)});
  const auto watcher = std::make_shared<rpc::Watcher>();
  caller().watch(*last, watcher, 7);
  EXPECT_FALSE(is_raised(watcher->event()));
  blocked = {};
  pollfd watched{.fd = watcher->event().fd().get(), .events = POLLIN, .revents = 0};
  until([&](Time /*deadline*/) { return ::poll(&watched, 1, 1000) == 1; });
  EXPECT_EQ(watcher->take_ready(), std::vector<std::uint64_t>{7});
  EXPECT_TRUE(results(last) == Texts{large});
}

TEST_F(RunTest, AFailedInputFailsItsDependentsAndFreesTheirQueue) {
  spawn(2);
  Blocked blocked = block(1);
  const CallPtr second = submit({2}, "note", "", {submit({1}, "absent")});
  const CallPtr third = submit({2}, "note", "", {second});
  blocked = {};
  EXPECT_EQ(failure(third).details, "no method absent");
  EXPECT_TRUE(notes(2).empty());
}

TEST_F(RunTest, AStreamRunsAheadOfItsReaderByOneWindowAtMost) {
  constexpr std::size_t kTaken = 5 * limits::kStreamWindow;
  rpc::Request request = request_of(route_to(spawn(1), "count", rpc::CallKind::kStream));
  const CallPtr call = caller().try_submit(request);
  for (std::size_t item = 0; item < kTaken; ++item) {
    until([&](Time deadline) { return caller().wait_for_item(*call, deadline); });
    ASSERT_EQ(text_of(caller().take_item(*call).value()), concat(item));
  }
  caller().close_stream(*call);
  EXPECT_LE(std::stoul(results(call).at(0)), kTaken + limits::kStreamWindow);
}

TEST_F(RunTest, UnfinishedCallsAreBoundedAndSmallOnesHaveRoomOfTheirOwn) {
  const Workers workers = spawn(1);
  Blocked blocked = block(1);
  rpc::Request refused;
  // The calls share one blob, so the bound is reached without using that much memory.
  const auto fill = [&](std::size_t size, std::size_t bound) {
    const rpc::Request request = request_of(route_to(workers, "note"), std::string(size, 'a'));
    std::size_t queued = 0;
    for (refused = request; queued <= bound && caller().try_submit(refused); refused = request)
      queued += size;
    EXPECT_LE(queued, bound);
    EXPECT_GE(queued, bound - (2 * size));
    EXPECT_FALSE(caller().wait_for_room(refused, Clock::now()));
  };
  fill(8 * limits::kMiB, limits::kQueuedLargeBytes);
  fill(limits::kMiB / 2, limits::kQueuedSmallBytes);
  blocked = {};
  until([&](Time deadline) { return caller().wait_for_room(refused, deadline); });
  EXPECT_TRUE(caller().try_submit(refused));
}

TEST_F(RunTest, AnErrorFailsTheCallWithoutWaitingForAStuckRank) {
  const Workers workers = spawn(2);
  Blocked blocked = block(1);
  const rpc::Failure error = failure(submit(workers, "absent"));
  EXPECT_EQ(error.cause, Cause::kRaised);
  EXPECT_EQ(error.rank, 1U);
  blocked = {};
  EXPECT_EQ(results(submit(workers, "echo", "usable")), Texts(2, "usable"));
}

TEST_F(RunTest, AnErrorThatNobodyReadsIsPrinted) {
  CallPtr call = submit(spawn(1), "absent");
  finish(call);
  EXPECT_TRUE(has(stderr_of([&] { call.reset(); }), "no method absent"));
}

TEST_F(RunTest, AKillWakesEveryWaiterAndSparesResultsAndOtherWorkers) {
  const Workers workers = spawn(2);
  const pid_t pid = pid_of(2);
  const CallPtr earlier = submit({2}, "echo", large);
  const Blocked blocked = block(2);
  std::deque<std::jthread> waiters;
  for (int i = 0; i < 3; ++i) {
    waiters.emplace_back(
        [this, call = submit(workers, "note")] { EXPECT_EQ(failure(call).signal, SIGKILL); });
  }
  const CallPtr holding = submit({2}, "echo", large);
  ::kill(pid, SIGKILL);
  waiters.clear();
  EXPECT_TRUE(has(failure(blocked.call).text, concat("(pid ", pid, ") was killed by SIGKILL during read()")));
  EXPECT_EQ(failure(holding).cause, Cause::kDied);
  EXPECT_EQ(failure(submit(workers, "note")).cause, Cause::kDied);
  EXPECT_TRUE(results(earlier) == Texts{large});
  EXPECT_EQ(notes(1).size(), 3U);
  EXPECT_EQ(driver->allocator().usage().leased, 0U);
}

TEST_F(RunTest, AKilledWorkersRecordEndsWithWhatItWasRunning) {
  spawn(1);
  const pid_t pid = pid_of(1);
  const Blocked blocked = block(1);
  ::kill(pid, SIGKILL);
  failure(blocked.call);
  close();
  EXPECT_EQ(sys::read_file(folder / "worker-1.events").value().size(),
            sizeof(recorder::FileHeader) + sizeof(recorder::Event));
  EXPECT_TRUE(has(sys::read_file(folder / "state.json").value(),
                  "\"id\":" + std::to_string(blocked.call->id()) + ",\"parent\":0"));
}

TEST_F(RunTest, AProgramThatCannotStartFailsItsCalls) {
  const Workers workers = driver->spawn("mesh", {{command_of({folder / "absent"})}});
  EXPECT_EQ(failure(submit(workers, "note")).exit_code, 127);
}

TEST_F(RunTest, TheAgentsDeathFailsEveryCall) {
  spawn(1);
  const Blocked blocked = block(1);
  ::kill(agent, SIGKILL);
  EXPECT_TRUE(has(failure(blocked.call).text, "agent"));
  EXPECT_THROW(spawn(1, "other"), Error);
  close();
}

TEST_F(RunTest, AStopKillsAStuckWorkerAndFreesTheName) {
  const Workers workers = spawn(1);
  EXPECT_THROW(spawn(1), BadInput);
  const Blocked blocked = block(1);
  driver->stop(workers);
  EXPECT_EQ(failure(blocked.call).cause, Cause::kStopped);
  EXPECT_EQ(results(submit(spawn(1), "echo", "again")), Texts{"again"});
}

TEST_F(RunTest, ClosingLeavesNoProcessOrDescriptorButResultsStayValid) {
  spawn(2);
  {
    const std::array pids{pid_of(1), pid_of(2), std::stoi(results(submit({1}, "start_daemon")).at(0))};
    const CallPtr earlier = submit({2}, "echo", large);
    const Blocked blocked = block(2);
    ASSERT_TRUE(std::ranges::all_of(pids, is_running));
    EXPECT_EQ(close(), 0);
    EXPECT_TRUE(std::ranges::none_of(pids, is_running));
    EXPECT_EQ(failure(blocked.call).cause, Cause::kStopped);
    EXPECT_EQ(failure(submit({1}, "note")).cause, Cause::kStopped);
    EXPECT_TRUE(results(earlier) == Texts{large});
  }
  driver.reset();
  EXPECT_EQ(open_descriptors(), descriptors_before);
}

}  // namespace
}  // namespace shoal::test
