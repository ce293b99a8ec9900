#include <algorithm>

#include "sequencer_rig.h"
#include "shoal/rpc/inbox.h"

namespace shoal::rpc {
namespace {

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
    if (sent[to].empty()) return false;
    const FromSequencer& message = sent[to].front();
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
    sent[to].pop_front();
    return true;
  }

  // Starts a call, or ends the one that is running.
  bool work(WorkerId worker) {
    if (const auto task = std::exchange(running[worker], nullptr)) {
      uplinks[worker].emplace_back(Returned{.call = task->invoke.call, .call_rank = task->invoke.call_rank});
      inboxes[worker].finish(task->invoke.call);
      return true;
    }
    const auto work = inboxes[worker].take_work();
    if (!work) return false;
    if (work->kind == WorkItem::Kind::kMark) {
      uplinks[worker].emplace_back(Mark{work->marked_for});
      return true;
    }
    running[worker] = work->task;
    order[worker].push_back(work->task->invoke.call);
    calls.at(work->task->invoke.call).ran_on.push_back(worker);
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
      EXPECT_EQ(simulation.sequencer.registry().load_of(worker).calls, 0U);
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
