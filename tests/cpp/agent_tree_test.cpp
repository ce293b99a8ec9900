// Real agents in a tree, on socket pairs. The test stands in for the driver and every relay, and the workers
// are shell scripts.
#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <map>
#include <sstream>
#include <thread>

#include "shoal/agent/remote_agents.h"
#include "shoal/base/text.h"
#include "shoal/recorder/recorder.h"
#include "shoal/rpc/agent_messages.h"
#include "support.h"

namespace shoal::test {
namespace {

// Lines for `seq 1 count`, as in a log and on the console.
std::string numbers_to(int count) {
  std::string lines;
  for (int number = 1; number <= count; ++number) lines += concat(number, "\n");
  return lines;
}

// What follows `mark` in each line that has it.
std::string after_each(const std::string& text, std::string_view mark) {
  std::string rests;
  std::istringstream lines(text);
  for (std::string line; std::getline(lines, line);) {
    if (const std::size_t place = line.find(mark); place != std::string::npos)
      rests += concat(line.substr(place + mark.size()), "\n");
  }
  return rests;
}

// A chain, in which host N reports through host N - 1. Each host may have one worker, with its own number.
struct AgentTreeTest : testing::Test {
  struct Host {
    TempFolder folder;
    pid_t pid = 0;
    std::optional<sys::PacketSocket> socket;
  };

  void TearDown() override {
    for (auto& [number, host] : hosts) kill_agent(number);
  }

  void start_chain(rpc::HostId last, bool fold_output = true) {
    for (rpc::HostId number = 0; number <= last; ++number) {
      Host& host = hosts[number];
      auto [ours, theirs] = sys::socket_pair();
      const sys::Fd output(
          ::open((shared / "console").c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600));
      host.pid = sys::start_process(
          {.arguments = {AGENT_PROGRAM, concat(sys::kFirstInheritedFd), concat(::getpid())},
           .environment = {},
           .directory = "/"},
          std::array{theirs.get()}, {output.get(), STDERR_FILENO});
      host.socket.emplace(std::move(ours));
      const rpc::AgentOptions options{.folder = host.folder.path(),
                                      .grace_ns = Duration(std::chrono::minutes(1)).count(),
                                      .fold_output = fold_output};
      tell(number, rpc::Greet{.host = number, .options = options}, recorder_fds());
      if (number == 0) continue;
      tell(0, rpc::AddHost{.host = number, .name = concat("n", number)});
      attach(number, number - 1);
    }
    eventually([&] { return std::filesystem::exists(hosts[0].folder / "state.json"); });
  }

  static std::vector<sys::Fd> recorder_fds() {
    std::vector<sys::Fd> fds;
    fds.push_back(recorder::Recorder::create_memory());
    fds.push_back(recorder::Recorder::create_stack_file());
    fds.push_back(sys::Event().fd().duplicate());
    return fds;
  }

  void tell(rpc::HostId host, const rpc::ToAgent& message, std::vector<sys::Fd> fds = {}) {
    hosts[host].socket.value().send(rpc::to_packet(message, std::move(fds)));
  }

  void attach(rpc::HostId child, rpc::HostId parent) {
    auto [upper, lower] = sys::socket_pair();
    const auto only = [](sys::Fd fd) {
      std::vector<sys::Fd> fds;
      fds.push_back(std::move(fd));
      return fds;
    };
    tell(parent, rpc::AddChild{child}, only(std::move(upper)));
    tell(child, rpc::SetParent{parent}, only(std::move(lower)));
  }

  // The script can `await NAME` of a file that the test writes, and touch one for it.
  void run_on(rpc::HostId host, const std::string& script) {
    const sys::Command command{
        .arguments = {"/bin/sh", "-c", "await() { until [ -e $1 ]; do sleep 0.02; done; }; " + script},
        .environment = {"PATH=/usr/bin:/bin"},
        .directory = shared.path()};
    tell(0, rpc::Placed{.host = host, .worker = host, .origin = host, .mesh = "m", .rank = host});
    tell(host,
         rpc::StartWorker{.worker = host, .origin = host, .mesh = "m", .rank = host, .launch = {command}},
         recorder_fds());
  }

  void kill_agent(rpc::HostId host) {
    if (hosts[host].pid == 0) return;
    ::kill(hosts[host].pid, SIGKILL);
    ::waitpid(std::exchange(hosts[host].pid, 0), nullptr, 0);
  }

  void lose(rpc::HostId host) {
    kill_agent(host);
    tell(0, rpc::LoseHost{.host = host, .description = "was lost."});
  }

  std::string ask(const std::string& question) {
    sys::Fd fd(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
    sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
    (hosts[0].folder / "agent.socket").copy(address.sun_path, sizeof address.sun_path - 1);
    sys::check(::connect(fd.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address), "connect");
    sys::PacketSocket agent(std::move(fd));
    agent.send({.bytes = question, .fds = {}});
    std::string answer;
    while (answer.empty()) answer = agent.receive(patience()).value().bytes;
    return answer;
  }

  template <class Condition>
  static void eventually(const Condition& holds) {
    for (const Time deadline = patience(); !holds();
         std::this_thread::sleep_for(std::chrono::milliseconds(10))) {
      if (Clock::now() >= deadline) throw std::runtime_error("a wait never ended");
    }
  }

  void await(const std::string& file) const {
    eventually([&] { return std::filesystem::exists(shared / file); });
  }
  std::string file(const std::string& name) { return sys::read_file(hosts[0].folder / name).value_or(""); }
  std::string log_of(rpc::WorkerId worker) {
    return after_each(file(concat("worker-", worker, ".log")), " o ");
  }
  [[nodiscard]] std::string shown_of(rpc::WorkerId worker) const {
    return after_each(sys::read_file(shared / "console").value_or(""), concat("m[", worker, "] | "));
  }

  TempFolder shared;
  std::map<rpc::HostId, Host> hosts;
};

TEST_F(AgentTreeTest, AFlatRunSendsItsRecordsUnasked) {
  start_chain(1);
  run_on(1, "seq 2000; await never");
  eventually([&] { return log_of(1).size() >= numbers_to(2000).size(); });
  EXPECT_TRUE(log_of(1) == numbers_to(2000));
}

TEST_F(AgentTreeTest, ADeepRunSendsOnlyALogsTailUntilItIsAskedFor) {
  start_chain(2);
  run_on(2, "seq 2000; await never");
  eventually([&] { return log_of(2).ends_with("\n2000\n"); });
  EXPECT_LT(log_of(2).size(), numbers_to(2000).size() / 2);
  EXPECT_EQ(ask("fetch .log 0 2"), R"({"incomplete":[],"unsettled":[]})");
  EXPECT_TRUE(log_of(2) == numbers_to(2000));
}

TEST_F(AgentTreeTest, WhatExplainsADeathSurvivesItsHost) {
  start_chain(2);
  run_on(2, "seq 20000; echo 'out of luck' >&2; exit 3");
  eventually(
      [&] { return has(file("state.json"), "out of luck") && has(file("worker-2.log"), "e out of luck"); });
  lose(2);
  EXPECT_TRUE(has(ask("fetch .log 0"), R"("incomplete":["n2"])"));
  EXPECT_TRUE(has(ask("status"), "exited with code 3"));
  EXPECT_TRUE(has(log_of(2), "\n19999\n20000\n"));
}

TEST_F(AgentTreeTest, HostsBelowALostOneLoseNothingAndRepeatNothing) {
  start_chain(3, false);
  for (const rpc::HostId host : {2U, 3U})
    run_on(host,
           concat("seq 1000; await frozen; seq 1001 2000; touch said", host, "; await moved; seq 2001 3000"));
  for (const rpc::HostId host : {2U, 3U}) eventually([&] { return shown_of(host).ends_with("\n1000\n"); });
  ::kill(hosts[1].pid, SIGSTOP);
  shared.write("frozen", "");
  await("said2");
  await("said3");

  const std::string state = ask("status");
  EXPECT_TRUE(has(state, R"("name":"n1","number":1,"silent":true,"age")"));
  EXPECT_TRUE(has(state, R"("name":"n2","number":2,"silent":true,"behind":"n1")"));
  EXPECT_TRUE(has(state, R"("name":"n3","number":3,"silent":true,"behind":"n1")"));
  EXPECT_EQ(ask("fetch .log 0 2"), R"({"incomplete":["n2"],"unsettled":["n2"]})");

  lose(1);
  attach(2, 0);
  shared.write("moved", "");
  for (const rpc::HostId host : {2U, 3U}) {
    eventually([&] { return shown_of(host).ends_with("\n3000\n"); });
    EXPECT_TRUE(shown_of(host) == numbers_to(3000));
    ask("fetch .log 0");
    EXPECT_TRUE(log_of(host) == numbers_to(3000));
  }
  EXPECT_FALSE(has(ask("status"), R"("silent":true)"));
  EXPECT_FALSE(has(ask("examine"), R"("silent":true)"));
}

TEST_F(AgentTreeTest, EveryHostsRecordsGetThroughAtTheEnd) {
  constexpr int kLines = 100'000;  // several windows of them
  start_chain(3);
  for (const rpc::HostId host : {1U, 3U})
    run_on(host, concat("seq ", kLines, "; touch said", host, "; await never"));
  await("said1");
  await("said3");
  for (const rpc::HostId host : {1U, 2U, 0U, 3U}) tell(host, rpc::Goodbye{});
  for (auto& [number, host] : hosts) {
    int status = -1;
    ::waitpid(std::exchange(host.pid, 0), &status, 0);
    EXPECT_EQ(status, 0);
  }
  for (const rpc::HostId host : {1U, 3U}) EXPECT_TRUE(log_of(host) == numbers_to(kLines));
  EXPECT_FALSE(has(file("state.json"), R"("phase":"preparing")"));
}

TEST_F(AgentTreeTest, AWorkerThatIsSlowToExitDoesNotCostItsHostsRecords) {
  constexpr int kLines = 20'000;
  start_chain(2);
  run_on(2, concat("seq ", kLines, "; echo $$ > pid; mv pid said; exec sleep 600"));
  await("said");
  eventually([&] { return log_of(2).ends_with(concat("\n", kLines, "\n")); });
  // Its agent cannot reap it before its tracer has.
  const pid_t worker = std::stoi(sys::read_file(shared / "said").value_or(""));
  if (::ptrace(PTRACE_SEIZE, worker, nullptr, nullptr) != 0)
    GTEST_SKIP() << "processes cannot be traced here";
  for (auto& [number, host] : hosts) host.socket.reset();
  ::waitpid(std::exchange(hosts[0].pid, 0), nullptr, 0);
  EXPECT_TRUE(log_of(2) == numbers_to(kLines));
  ::waitpid(worker, nullptr, 0);
}

// The head's part alone, on a clock that the test turns.
struct RemoteAgentsTest : testing::Test {
  RemoteAgentsTest() {
    console.divert([this](const agent::Console::Message& message) { said += message.text; });
    auto [upper, lower] = sys::socket_pair();
    children.add(1, std::move(upper));
    host.emplace(std::move(lower));
  }

  void hear(const agent::ToHead& message) {
    const agent::Parcel parcel{.host = 1, .number = ++sent, .bytes = rpc::to_packet(message).bytes};
    host.value().send(rpc::to_packet(agent::ToParent(agent::Parcels{{parcel}})));
    pass_a_second();
  }

  void pass_a_second() { remotes.read(now += std::chrono::seconds(1)); }

  TempFolder folder;
  std::string said;
  agent::Console console{[](int /*fd*/, std::string_view /*text*/) { return true; }, false};
  agent::ChildLinks children{console};
  agent::RemoteAgents remotes{folder.path(), console, children};
  std::optional<sys::PacketSocket> host;
  std::uint64_t sent = 0;
  Time now = Clock::now();
};

TEST_F(RemoteAgentsTest, TheHeadWaitsOnOnlyForAHostThatIsEnding) {
  const agent::RecordPiece piece{.name = "worker-1.log", .limit = 100, .bytes = "a\n"};
  hear(piece);
  EXPECT_LT(remotes.last_words_at(), now);
  hear(agent::HostReport{.is_ending = true});
  hear(piece);
  EXPECT_EQ(remotes.last_words_at(), now);
  remotes.say_what_is_missing();
  EXPECT_TRUE(has(said, "of 1 of the hosts did not all come"));
}

TEST_F(RemoteAgentsTest, TheHeadWaitsWhileTheDriverTakesJournalsAndSaysIfSomeAreLeft) {
  auto [ours, theirs] = sys::socket_pair();
  sys::PacketSocket driver(std::move(ours));
  remotes.send_journals_to(std::move(theirs));
  for (int count = 0; count < 200; ++count) hear(agent::JournalLines{std::string(30'000, 'j')});
  hear(agent::Farewell{});
  EXPECT_LT(remotes.last_words_at(), now);
  while (driver.receive()) {
  }
  pass_a_second();
  EXPECT_EQ(remotes.last_words_at(), now);
  EXPECT_FALSE(remotes.is_over());
  remotes.say_what_is_missing();
  EXPECT_TRUE(has(std::exchange(said, ""), "figures and episodes"));
  for (; !remotes.is_over(); pass_a_second()) driver.receive();
  remotes.say_what_is_missing();
  EXPECT_EQ(said, "");
}

}  // namespace
}  // namespace shoal::test
