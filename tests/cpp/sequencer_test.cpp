#include <csignal>

#include "sequencer_rig.h"

namespace shoal::rpc {
namespace {

using test::has;
using Cause = Failure::Cause;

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
  sequencer.on_exit(2, {.signal = SIGKILL, .description = "was killed."});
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
  EXPECT_EQ(test::stderr_of([this] { sequencer.on_exit(1, {.code = 3, .description = "exited."}); }),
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
  const WorkerId heir = sequencer.registry().add({.mesh = "mesh", .rank = 1, .origin = 2});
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
  const std::vector<CallSurvey> calls = sequencer.inspector().survey({});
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
  for (const FromSequencer& message : sent[kDriver]) {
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
  sequencer.handle(kDriver, Explain{.call = 3, .about = 2});
  const std::string text = test::text_of(take_only<Finished>(kDriver).results.at(0));
  EXPECT_TRUE(has(text, "lacks 3 of 4 ranks"));
  EXPECT_TRUE(has(text, "mesh[1-2] on host: running it"));
  EXPECT_TRUE(has(text, "mesh[3] on host: still at slow(), call 1"));
}

}  // namespace
}  // namespace shoal::rpc
