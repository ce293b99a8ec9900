#pragma once

#include <array>
#include <deque>
#include <map>

#include "routes.h"
#include "shoal/base/text.h"
#include "shoal/rpc/sequencer.h"
#include "support.h"

namespace shoal::rpc {

using test::route_to;
using test::Workers;
using Lines = std::vector<std::string>;

constexpr CallId call_from(WorkerId caller, CallId count) {
  return (CallId{caller} << kCallCountBits) + count;
}

// "Invoke 1", or "Invoke 4.1" for worker 4's first call.
inline std::string describe(const FromSequencer& any) {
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
struct Rig : Outbox {
  static constexpr WorkerId kWorkers = 4;

  Rig() {
    for (std::uint32_t rank = 0; rank < kWorkers; ++rank)
      sequencer.registry().add({.mesh = "mesh", .rank = rank});
  }

  void send(WorkerId to, FromSequencer message) override { sent[to].push_back(std::move(message)); }
  void invoke(Invoke call, std::span<const ActiveCall::Rank> ranks, std::vector<Blobs> pieces) override {
    for (const ActiveCall::Rank& rank : ranks) {
      call.answers = rank.answers;
      if (!pieces.empty()) call.pieces = pieces.at(call.call_rank);
      send(rank.worker, call);
      ++call.call_rank;
    }
  }
  void probe(CallId /*call*/, Workers workers) override { probed = std::move(workers); }
  void end(WorkerId worker, const std::string& /*reason*/) override { ended.push_back(worker); }
  void kill(WorkerId worker, const std::string& /*reason*/) override { killed.push_back(worker); }
  void tell_supervisor(PoolEvent event) override { events.push_back(std::move(event)); }

  void submit(CallId call, Route route, bool fed = true) {
    sequencer.handle(caller_of(call),
                     Submit{.call = call, .route = std::make_shared<Route>(std::move(route)), .fed = fed});
  }
  void submit(CallId call, const Workers& workers, CallKind kind = CallKind::kMethod, bool fed = true) {
    submit(call, route_to(workers, "step", kind), fed);
  }
  void returns(WorkerId worker, CallId call, std::uint32_t call_rank, std::string value = "") {
    sequencer.handle(worker, Returned{.call = call, .call_rank = call_rank, .value = Blob(std::move(value))});
  }
  void raises(WorkerId worker, CallId call, std::uint32_t call_rank, const std::string& error) {
    sequencer.handle(worker,
                     Raised{.call = call, .call_rank = call_rank, .summary = error, .traceback = error});
  }

  Lines take(WorkerId to) {
    Lines lines;
    for (const FromSequencer& message : std::exchange(sent[to], {})) lines.push_back(describe(message));
    return lines;
  }
  template <class Message>
  Message take_only(WorkerId to) {
    const auto messages = std::exchange(sent[to], {});
    EXPECT_EQ(messages.size(), 1U);
    return std::get<Message>(messages.at(0));
  }
  Failure failure() { return take_only<Failed>(kDriver).failure; }

  std::map<WorkerId, std::deque<FromSequencer>> sent;
  Workers probed;
  Workers ended;
  Workers killed;
  std::vector<PoolEvent> events;
  Sequencer sequencer{*this, "host"};
};

}  // namespace shoal::rpc
