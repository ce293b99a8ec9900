#include "shoal/rpc/sequencer.h"

#include <algorithm>
#include <array>
#include <csignal>
#include <deque>
#include <map>

#include "routes.h"
#include "shoal/base/text.h"
#include "shoal/rpc/inbox.h"
#include "support.h"

namespace shoal::rpc {
namespace {

using test::has;
using test::route_to;
using test::Workers;
using Cause = Failure::Cause;
using Lines = std::vector<std::string>;

constexpr CallId call_from(WorkerId caller, CallId count) {
  return (CallId{caller} << kCallCountBits) + count;
}

// "Invoke 1", or "Invoke 4.1" for worker 4's first call.
std::string describe(const FromSequencer& any) {
  constexpr std::array kNames{"Invoke",        "Feed",        "Resume",   "Hold",   "Drop",
                              "Release",       "Stop",        "Finished", "Failed", "Yielded",
                              "CancelRefused", "FailedAlike", "Mark"};
  static_assert(kNames.size() == std::variant_size_v<FromSequencer>);
  std::string text = kNames.at(any.index());
  std::visit(
      [&text](const auto& message) {
        if constexpr (requires { message.call; }) text += call_name(message.call).substr(4);
      },
      any);
  return text;
}

// A sequencer whose messages go nowhere. Workers 1 to 4 are ranks 0 to 3 of "mesh".
struct Rig : Sequencer::Outbox {
  static constexpr WorkerId kWorkers = 4;

  Rig() {
    for (std::uint32_t rank = 0; rank < kWorkers; ++rank)
      sequencer.roster().add({.mesh = "mesh", .rank = rank});
  }

  void send(WorkerId to, FromSequencer message) override { mail[to].push_back(std::move(message)); }
  void probe(CallId /*call*/, Workers workers) override { probed = std::move(workers); }
  void end(WorkerId worker, const std::string& /*reason*/) override { ended.push_back(worker); }

  void submit(CallId call, Route route, bool fed = true) {
    sequencer.handle(caller_of(call),
                     Submit{.call = call, .route = std::make_shared<Route>(std::move(route)), .fed = fed});
  }
  void submit(CallId call, const Workers& workers, CallKind kind = CallKind::kMethod, bool fed = true) {
    submit(call, route_to(workers, "step", kind), fed);
  }
  void returns(WorkerId worker, CallId call, std::uint32_t seat, std::string value = "") {
    sequencer.handle(worker, Returned{.call = call, .seat = seat, .value = Blob(std::move(value))});
  }
  void raises(WorkerId worker, CallId call, std::uint32_t seat, const std::string& error) {
    sequencer.handle(worker, Raised{.call = call, .seat = seat, .summary = error, .traceback = error});
  }

  Lines take(WorkerId to) {
    Lines lines;
    for (const FromSequencer& message : std::exchange(mail[to], {})) lines.push_back(describe(message));
    return lines;
  }
  template <class Message>
  Message take_only(WorkerId to) {
    const auto messages = std::exchange(mail[to], {});
    EXPECT_EQ(messages.size(), 1U);
    return std::get<Message>(messages.at(0));
  }
  Failure failure() { return take_only<Failed>(kDriver).failure; }

  std::map<WorkerId, std::deque<FromSequencer>> mail;
  Workers probed;
  Workers ended;
  Sequencer sequencer{*this, "host"};
};

struct SequencerTest : testing::Test, Rig {};

TEST_F(SequencerTest, GathersOneResultForEachGroupInAnyOrder) {
  Route route = route_to({1, 2, 3}, "step");
  route.targets[2] = {.worker = 3, .group = 1, .answers = false};
  route.groups = 2;
  submit(1, route);
  returns(2, 1, 1, "second");
  returns(3, 1, 2, "replica");
  EXPECT_EQ(take(kDriver), Lines{});
  EXPECT_EQ(sequencer.replies_due(1), 1U);
  returns(1, 1, 0, "first");
  const Blobs results = take_only<Finished>(kDriver).results;
  ASSERT_EQ(results.size(), 2U);
  EXPECT_EQ(results[0].heap_bytes(), "first");
  EXPECT_EQ(results[1].heap_bytes(), "second");
}

TEST_F(SequencerTest, RefusesNonsenseWithoutQueueingAnything) {
  EXPECT_THROW(submit(1, Workers{1, kWorkers + 1}), Error);
  EXPECT_THROW(submit(2, Workers{}), Error);
  EXPECT_EQ(take(1), Lines{});
  submit(3, Workers{1, 2});
  EXPECT_THROW(returns(1, 3, 1), Error);
  EXPECT_THROW(returns(1, 3, 2), Error);
}

TEST_F(SequencerTest, PicksTheLeastBusyGroupButNotTheCallersOwnNorADeadOne) {
  Route any = route_to({1, 2, 3}, "step");
  any.one_group = true;
  submit(1, Workers{1, 3});
  submit(2, any);
  EXPECT_EQ(take(2), Lines{"Invoke 2"});
  returns(2, 2, 0);
  sequencer.on_exit(1, {});
  submit(call_from(2, 1), any);
  EXPECT_EQ(take(3), (Lines{"Invoke 1", "Invoke 2.1"}));
}

TEST_F(SequencerTest, ACancelNeedsEveryRanksVote) {
  submit(1, Workers{1, 2});
  sequencer.handle(kDriver, Cancel{1});
  sequencer.handle(1, Vote{.call = 1, .held = true});
  EXPECT_EQ(take(kDriver), Lines{});
  sequencer.handle(2, Vote{.call = 1, .held = true});
  EXPECT_EQ(failure().cause, Cause::kCancelled);
  for (const WorkerId worker : {1U, 2U}) EXPECT_EQ(take(worker), (Lines{"Invoke 1", "Hold 1", "Drop 1"}));
}

TEST_F(SequencerTest, OneRankThatHasStartedReleasesTheRest) {
  submit(1, Workers{1, 2});
  sequencer.handle(kDriver, Cancel{1});
  sequencer.handle(2, Vote{.call = 1, .held = false});
  sequencer.handle(1, Vote{.call = 1, .held = true});
  EXPECT_EQ(take(kDriver), Lines{"CancelRefused 1"});
  EXPECT_EQ(take(1), (Lines{"Invoke 1", "Hold 1", "Release 1"}));
}

TEST_F(SequencerTest, ADeathDuringAVoteReleasesTheRest) {
  submit(1, Workers{1, 2});
  sequencer.handle(kDriver, Cancel{1});
  sequencer.handle(1, Vote{.call = 1, .held = true});
  sequencer.on_exit(2, {.code = 1});
  EXPECT_EQ(failure().cause, Cause::kDied);
  EXPECT_EQ(take(1), (Lines{"Invoke 1", "Hold 1", "Release 1"}));
}

TEST_F(SequencerTest, ACallWithoutItsInputsIsCancelledWithNoVote) {
  submit(1, {1}, CallKind::kMethod, false);
  sequencer.handle(kDriver, Cancel{1});
  EXPECT_EQ(failure().cause, Cause::kCancelled);
  EXPECT_EQ(take(1), (Lines{"Invoke 1", "Drop 1"}));
}

TEST_F(SequencerTest, APushWaitsForItsCallersEarlierCallsAndHoldsUpOnlyItsLaterOnes) {
  submit(1, Workers{1});
  submit(2, {1, 2}, CallKind::kPush);
  submit(3, Workers{2, 3});
  submit(4, Workers{3});
  submit(5, Workers{4});
  submit(call_from(4, 1), Workers{2});
  EXPECT_EQ(take(2), Lines{"Invoke 4.1"});
  EXPECT_EQ(take(3), Lines{});
  EXPECT_EQ(take(4), Lines{"Invoke 5"});
  EXPECT_TRUE(sequencer.eager());
  returns(1, 1, 0);
  EXPECT_EQ(take(2), (Lines{"Invoke 2", "Invoke 3"}));
  EXPECT_EQ(take(3), (Lines{"Invoke 3", "Invoke 4"}));
  EXPECT_FALSE(sequencer.eager());
}

TEST_F(SequencerTest, APushWaitsForItsInputsButNotForAStream) {
  submit(1, {1}, CallKind::kStream);
  submit(2, {1}, CallKind::kPush, false);
  EXPECT_EQ(take(1), Lines{"Invoke 1"});
  sequencer.handle(kDriver, Feed{.call = 2, .inputs = {{Blob("weights")}}});
  EXPECT_EQ(take_only<Invoke>(1).inputs.at(0).at(0).heap_bytes(), "weights");
}

TEST_F(SequencerTest, APushThatLosesAWorkerFailsAndLetsLaterCallsGo) {
  submit(1, {1, 2}, CallKind::kPush, false);
  submit(2, Workers{1});
  sequencer.on_exit(2, {.code = 1});
  EXPECT_EQ(take(kDriver), Lines{"Failed 1"});
  EXPECT_EQ(take(1), Lines{"Invoke 2"});
}

// Worker 1 is the source, and worker 2 the target.
struct GateTest : SequencerTest {
  GateTest() {
    submit(call_from(3, 1), Workers{1});
    Route route = route_to({1, 2}, "push", CallKind::kPush);
    route.sources = 1;
    submit(1, route);
  }
  void reaches_mark(WorkerId worker) { sequencer.handle(worker, Mark{1}); }
};

TEST_F(GateTest, TargetsServeUntilTheSourcesHaveReachedThePushAndThenCallsWaitBehindIt) {
  submit(call_from(4, 1), Workers{2});
  submit(call_from(4, 2), Workers{1});
  EXPECT_EQ(take(1), (Lines{"Invoke 3.1", "Mark 1"}));
  EXPECT_EQ(take(2), Lines{"Invoke 4.1"});
  reaches_mark(1);
  submit(call_from(3, 2), Workers{2});
  EXPECT_EQ(take(2), Lines{"Mark 1"});
  reaches_mark(2);
  EXPECT_EQ(take(1), (Lines{"Invoke 1", "Invoke 4.2"}));
  EXPECT_EQ(take(2), (Lines{"Invoke 1", "Invoke 3.2"}));
}

TEST_F(GateTest, ACallThatABusyRankMayWaitForGoesAheadEvenByWayOfAnotherWorker) {
  reaches_mark(1);
  take(1);
  submit(call_from(4, 1), Workers{1});
  EXPECT_EQ(take(1), Lines{});
  submit(call_from(2, 1), Workers{4});
  EXPECT_EQ(take(1), (Lines{"Invoke 4.1", "Mark 1"}));
  reaches_mark(2);
  EXPECT_EQ(take(1), Lines{});
  reaches_mark(1);
  EXPECT_EQ(take(1), Lines{"Invoke 1"});
}

TEST_F(GateTest, ACancelLetsTheWaitingCallsGo) {
  submit(call_from(4, 1), Workers{1});
  take(1);
  sequencer.handle(kDriver, Cancel{1});
  EXPECT_EQ(failure().cause, Cause::kCancelled);
  reaches_mark(1);
  EXPECT_EQ(take(1), Lines{"Invoke 4.1"});
}

TEST_F(SequencerTest, ADeathFailsItsCallsAtOnceAndLaterOnesReachNoRank) {
  submit(1, Workers{1, 2});
  sequencer.on_exit(2, {.signal = SIGKILL, .story = "was killed."});
  const Failure death = failure();
  EXPECT_EQ(death.text, "mesh[1] on host was killed.");
  EXPECT_EQ(death.signal, SIGKILL);
  submit(2, Workers{1, 2});
  EXPECT_EQ(failure().text, death.text);
  submit(3, Workers{1});
  EXPECT_EQ(take(1), (Lines{"Invoke 1", "Invoke 3"}));
  returns(1, 1, 0);
  returns(1, 3, 0);
  EXPECT_EQ(take(kDriver), Lines{"Finished 3"});
}

TEST_F(SequencerTest, ADeathThatFailsNoCallIsPrinted) {
  EXPECT_EQ(test::stderr_of([this] { sequencer.on_exit(1, {.code = 3, .story = "exited."}); }),
            "shoal: mesh[0] on host exited.\n");
}

TEST_F(SequencerTest, ADeadCallersCallsGoOnUnlessOnlyItCouldFeedThem) {
  submit(call_from(4, 1), Workers{1});
  submit(call_from(4, 2), {1}, CallKind::kMethod, false);
  sequencer.on_exit(4, {});
  EXPECT_EQ(take(1), (Lines{"Invoke 4.1", "Invoke 4.2", "Drop 4.2"}));
}

TEST_F(SequencerTest, TheFirstErrorFailsTheCallAndLaterOnesAreConsequences) {
  submit(1, Workers{1, 2, 3, 4});
  raises(2, 1, 1, "first");
  EXPECT_EQ(probed, (Workers{1, 3, 4}));
  sequencer.on_probed(1);
  const Failure first = failure();
  EXPECT_EQ(first.details, "first");
  EXPECT_EQ(first.rank, 1U);
  EXPECT_EQ(test::stderr_of([this] {
              raises(1, 1, 0, "second");
              raises(3, 1, 2, "second");
              returns(4, 1, 3);
            }),
            "shoal: mesh[0] also failed in step(), call 1, after mesh[1]: second\n");
  EXPECT_EQ(take(kDriver), Lines{});
}

TEST_F(SequencerTest, RanksThatFailAlikeAreNamedTogetherHoweverLate) {
  submit(1, Workers{1, 2, 3, 4});
  raises(2, 1, 1, "same");
  raises(1, 1, 0, "same");
  sequencer.on_probed(1);
  EXPECT_EQ(failure().text, "mesh[0-1] on host failed in step(), call 1.");
  EXPECT_EQ(test::stderr_of([this] { raises(4, 1, 3, "same"); }), "");
  EXPECT_EQ(take_only<FailedAlike>(kDriver).text, "mesh[0-1,3] on host failed in step(), call 1.");
}

TEST_F(SequencerTest, AReplacementTakesCallsOnlyBehindItsConstructorAndLateRepliesAreDropped) {
  submit(1, Workers{1, 2});
  sequencer.on_exit(2, {.signal = SIGKILL});
  EXPECT_EQ(failure().cause, Cause::kDied);
  const WorkerId heir = sequencer.roster().add({.mesh = "mesh", .rank = 1, .origin = 2});
  submit(2, Workers{2});
  EXPECT_EQ(failure().cause, Cause::kDied);
  submit(3, {heir}, CallKind::kConstructor);
  submit(4, Workers{2});
  returns(1, 1, 0);
  EXPECT_EQ(take(heir), (Lines{"Invoke 3", "Invoke 4"}));
  EXPECT_EQ(take(kDriver), Lines{});
}

TEST_F(SequencerTest, ASurveyTellsWhoHasFinishedAndWhatAPushIsBehind) {
  submit(1, Workers{1, 2});
  submit(2, {2, 3}, CallKind::kPush);
  returns(1, 1, 0);
  const std::vector<CallSurvey> calls = sequencer.survey({});
  ASSERT_EQ(calls.size(), 2U);
  EXPECT_EQ(calls[0].finished, Workers{1});
  EXPECT_EQ(calls[0].missing, Workers{2});
  EXPECT_EQ(calls[1].behind, std::vector<CallId>{1});
}

TEST_F(SequencerTest, ADyingPeerIsBlamedRatherThanTheRankThatNoticed) {
  submit(1, Workers{1, 2});
  raises(1, 1, 0, "connection reset");
  EXPECT_TRUE(has(test::stderr_of([this] { sequencer.on_exit(2, {.signal = SIGSEGV}); }),
                  "after mesh[1]: connection reset"));
  sequencer.on_probed(1);
  EXPECT_EQ(failure().signal, SIGSEGV);
}

TEST_F(SequencerTest, AFailedConstructorEndsItsMeshAndIsWhyItsCallsFail) {
  submit(1, {1, 2}, CallKind::kConstructor);
  submit(2, Workers{2});
  raises(1, 1, 0, "no such model");
  sequencer.on_probed(1);
  EXPECT_EQ(ended, (Workers{1, 2}));
  sequencer.on_exit(2, {.signal = SIGKILL});
  submit(3, Workers{2});
  for (const FromSequencer& message : mail[kDriver]) {
    EXPECT_EQ(std::get<Failed>(message).failure.details, "no such model");
  }
  EXPECT_EQ(take(kDriver), (Lines{"Failed 1", "Failed 2", "Failed 3"}));
}

TEST_F(SequencerTest, AStoppedWorkerFinishesWhatItHasAndTakesNoMore) {
  submit(1, Workers{1});
  sequencer.stop(1);
  submit(2, Workers{1});
  EXPECT_EQ(failure().cause, Cause::kStopped);
  EXPECT_EQ(take(1), (Lines{"Invoke 1", "Stop"}));
  returns(1, 1, 0);
  EXPECT_EQ(take(kDriver), Lines{"Finished 1"});
}

TEST_F(SequencerTest, AStopComesAfterTheCallsThatAPushHeldUp) {
  submit(1, Workers{1});
  submit(2, {1, 2}, CallKind::kPush);
  submit(3, Workers{2});
  sequencer.stop(2);
  EXPECT_EQ(take(2), Lines{});
  returns(1, 1, 0);
  EXPECT_EQ(take(2), (Lines{"Invoke 2", "Invoke 3", "Stop"}));
}

TEST_F(SequencerTest, ACrashDuringAStopIsStillADeath) {
  submit(1, Workers{1});
  sequencer.stop(1);
  sequencer.on_exit(1, {.signal = SIGSEGV, .crashed = true});
  EXPECT_EQ(failure().cause, Cause::kDied);
}

TEST_F(SequencerTest, ExplainsWhatEachMissingRankIsDoing) {
  submit(1, route_to({4}, "slow"));
  submit(2, Workers{1, 2, 3, 4});
  returns(1, 2, 0);
  sequencer.handle(kDriver, Explain{.call = 3, .subject = 2});
  const std::string text = test::text_of(take_only<Finished>(kDriver).results.at(0));
  EXPECT_TRUE(has(text, "lacks 3 of 4 ranks"));
  EXPECT_TRUE(has(text, "mesh[1-2] on host: running it"));
  EXPECT_TRUE(has(text, "mesh[3] on host: still at slow(), call 1"));
}

// The sequencer and real inboxes, joined by links that keep order but deliver at random moments.
struct Simulation : Rig {
  struct Record {
    Workers workers;
    Workers ran_on{};
    std::vector<bool> finished{};  // otherwise failed; one for each outcome that the caller got
  };

  void submit_any(test::Random& random) {
    const auto caller = static_cast<WorkerId>(random.between(0, kWorkers));
    const CallId call = call_from(caller, calls.size() + 1);
    Workers workers;
    const std::size_t chosen = random.between(1, (1U << kWorkers) - 1);
    for (WorkerId worker = 1; worker <= kWorkers; ++worker) {
      if ((chosen >> (worker - 1) & 1U) != 0) workers.push_back(worker);
    }
    calls.emplace(call, Record{.workers = workers});
    Route route = route_to(workers, "step", random.one_in(4) ? CallKind::kPush : CallKind::kMethod);
    if (route.kind == CallKind::kPush)
      route.sources = static_cast<std::uint32_t>(random.between(0, workers.size()));
    uplinks[caller].emplace_back(Submit{.call = call, .route = std::make_shared<Route>(std::move(route))});
    if (random.one_in(3)) uplinks[caller].emplace_back(Cancel{call});
  }

  bool deliver_up(WorkerId from) {
    if (uplinks[from].empty()) return false;
    sequencer.handle(from, uplinks[from].front());
    uplinks[from].pop_front();
    return true;
  }

  bool deliver_down(WorkerId to) {
    if (mail[to].empty()) return false;
    const FromSequencer& message = mail[to].front();
    Inbox& inbox = inboxes[to];
    if (const auto* invoke = std::get_if<Invoke>(&message)) inbox.on(*invoke);
    if (const auto* release = std::get_if<Release>(&message)) inbox.on(*release);
    if (const auto* mark = std::get_if<Mark>(&message)) inbox.on(*mark);
    if (const auto* drop = std::get_if<Drop>(&message)) inbox.drop(drop->call);
    if (const auto* hold = std::get_if<Hold>(&message)) {
      uplinks[to].emplace_back(Vote{.call = hold->call, .held = inbox.hold(hold->call)});
    }
    if (const auto* good = std::get_if<Finished>(&message)) calls.at(good->call).finished.push_back(true);
    if (const auto* bad = std::get_if<Failed>(&message)) calls.at(bad->call).finished.push_back(false);
    mail[to].pop_front();
    return true;
  }

  // Starts a call, or ends the one that is running.
  bool work(WorkerId worker) {
    if (const auto task = std::exchange(running[worker], nullptr)) {
      uplinks[worker].emplace_back(Returned{.call = task->invoke.call, .seat = task->invoke.seat});
      inboxes[worker].finish(task->invoke.call);
      return true;
    }
    const auto turn = inboxes[worker].take_turn();
    if (!turn) return false;
    if (turn->kind == Turn::Kind::kMark) {
      uplinks[worker].emplace_back(Mark{turn->marked_for});
      return true;
    }
    running[worker] = turn->task;
    order[worker].push_back(turn->task->invoke.call);
    calls.at(turn->task->invoke.call).ran_on.push_back(worker);
    return true;
  }

  void run(test::Random& random) {
    while (calls.size() < 30) {
      const auto process = static_cast<WorkerId>(random.between(0, kWorkers));
      if (random.one_in(12)) submit_any(random);
      if (random.one_in(2)) deliver_up(process);
      if (random.one_in(2)) deliver_down(process);
      if (random.one_in(3)) work(process);
    }
    for (bool moved = true; std::exchange(moved, false);) {
      for (WorkerId process = 0; process <= kWorkers; ++process) {
        if (deliver_up(process) || deliver_down(process) || work(process)) moved = true;
      }
    }
  }

  // What `runner` ran of the calls that it shares with `peer`.
  std::vector<CallId> shared(WorkerId runner, WorkerId peer) {
    std::vector<CallId> ids = order[runner];
    std::erase_if(ids, [&](CallId id) { return std::ranges::count(calls.at(id).workers, peer) == 0; });
    return ids;
  }

  std::map<CallId, Record> calls;
  std::map<WorkerId, std::deque<ToSequencer>> uplinks;
  std::map<WorkerId, Inbox> inboxes;
  std::map<WorkerId, std::shared_ptr<Task>> running;
  std::map<WorkerId, std::vector<CallId>> order;
};

TEST(Interleavings, EveryCallEndsOnceHavingRunOnAllRanksOrNone) {
  std::size_t cancelled = 0;
  test::for_seeds(150, [&cancelled](test::Random& random) {
    Simulation simulation;
    simulation.run(random);
    for (auto& [id, call] : simulation.calls) {
      ASSERT_EQ(call.finished.size(), 1U) << call_name(id);
      std::ranges::sort(call.ran_on);
      EXPECT_EQ(call.ran_on, call.finished[0] ? call.workers : Workers{}) << call_name(id);
      if (!call.finished[0]) ++cancelled;
    }
    for (WorkerId worker = 1; worker <= Rig::kWorkers; ++worker) {
      EXPECT_EQ(simulation.sequencer.roster()[worker].load, 0U);
    }
  });
  EXPECT_GT(cancelled, 100U);
}

TEST(Interleavings, RanksAgreeOnOneOrderThatKeepsEachCallers) {
  test::for_seeds(150, [](test::Random& random) {
    Simulation simulation;
    simulation.run(random);
    for (WorkerId worker = 1; worker <= Rig::kWorkers; ++worker) {
      for (WorkerId other = 1; other < worker; ++other) {
        EXPECT_EQ(simulation.shared(worker, other), simulation.shared(other, worker));
      }
      std::map<WorkerId, CallId> latest;
      for (const CallId id : simulation.order[worker])
        EXPECT_LT(std::exchange(latest[caller_of(id)], id), id);
    }
  });
}

}  // namespace
}  // namespace shoal::rpc
