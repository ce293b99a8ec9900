// What the driver and its agent say to each other, over a Unix socket.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "shoal/rpc/survey.h"
#include "shoal/sys/process.h"
#include "shoal/sys/socket.h"
#include "shoal/wire/codec.h"

namespace shoal::rpc {

// The descriptors that a worker inherits, in this order from sys::kFirstInheritedFd.
enum class WorkerFd : std::uint8_t {
  kRecorder,
  kStacks,
  kAgentEvent,
  kArena,
  kLink,
  kBellMemory,
  kBellEvent,
  kDriverBellMemory,
  kDriverBellEvent,
  kCount
};

inline sys::Fd take(std::vector<sys::Fd>& fds, WorkerFd which) {
  return std::move(fds.at(static_cast<std::size_t>(which)));
}

struct AgentOptions {
  std::string folder{};       // the run's, which exists
  std::string package{};      // Shoal's Python files, whose frames are not the user's
  std::int64_t grace_ns = 0;  // for a shutdown hook, and after SIGTERM
  std::int64_t stall_ns = 0;  // without progress, after which `stall_reporter` is run; zero for never
  sys::Command stall_reporter{};
  bool fold_output = true;  // otherwise the console shows every line
  static auto fields(auto& self) {
    return std::tie(self.folder, self.package, self.grace_ns, self.stall_ns, self.stall_reporter,
                    self.fold_output);
  }
};

// Comes with the driver's first three descriptors, in the order of WorkerFd.
struct Greet {
  std::uint16_t version = wire::kVersion;
  HostId host = kDriversHost;  // the agent's own
  AgentOptions options{};
  static auto fields(auto& self) { return std::tie(self.version, self.host, self.options); }
};

// Workers that must be gone, with their process groups, before another starts.
struct Precondition {
  std::vector<WorkerId> gone{};
  std::string reason{};  // as in "for GPU 0, held by trainer[0]"
  bool is_held = false;  // some are on other hosts, so it also waits for Proceed
  static auto fields(auto& self) { return std::tie(self.gone, self.reason, self.is_held); }
};

// A program that is run once for all the workers that name it. With no arguments, there is none.
struct Preparation {
  sys::Command command{};
  std::string doing{};  // as in "importing torch"
  static auto fields(auto& self) { return std::tie(self.command, self.doing); }
};

struct Launch {
  sys::Command command{};
  std::string interpreter{};  // `builder` is run unless this file exists
  Preparation builder{};
  Preparation fork_server{};  // which then starts the worker, in place of an exec
  HostId host = kDriversHost;
  // Each command's environment is what differs from the last launch on that host. A bare name unsets.
  bool has_only_changes = false;
  static auto fields(auto& self) {
    return std::tie(self.command, self.interpreter, self.builder, self.fork_server, self.host,
                    self.has_only_changes);
  }
};

// Comes with the worker's descriptors.
struct StartWorker {
  WorkerId worker = 0;
  WorkerId origin = 0;
  std::string mesh{};
  std::uint32_t rank = 0;
  Launch launch{};
  Precondition precondition{};
  static auto fields(auto& self) {
    return std::tie(self.worker, self.origin, self.mesh, self.rank, self.launch, self.precondition);
  }
};

struct Proceed {
  WorkerId worker = 0;
  static auto fields(auto& self) { return std::tie(self.worker); }
};

// To the driver's agent, for every host as it joins. The numbers come in any order, and may have gaps.
struct AddHost {
  HostId host = 0;
  std::string name{};
  static auto fields(auto& self) { return std::tie(self.host, self.name); }
};

// Comes with a connection to that host's agent, which now reports through this one. It replaces any other.
struct AddChild {
  HostId host = 0;
  sys::LinkKey key{};
  static auto fields(auto& self) { return std::tie(self.host, self.key); }
};

// Comes with a connection to that host's agent: after Greet on every host but the driver's, and whenever the
// host moves. An agent ends with its connection to the driver's host. If it loses another, it waits for this.
struct SetParent {
  HostId host = kDriversHost;
  sys::LinkKey key{};
  static auto fields(auto& self) { return std::tie(self.host, self.key); }
};

// Comes with a socket, on which the driver's agent then passes on what other hosts' workers log.
struct SendJournals {};

// A worker was ordered from another host, which may be lost before it has said a word of it.
struct Placed {
  HostId host = 0;
  WorkerId worker = 0;
  WorkerId origin = 0;
  std::string mesh{};
  std::uint32_t rank = 0;
  static auto fields(auto& self) {
    return std::tie(self.host, self.worker, self.origin, self.mesh, self.rank);
  }
};

// To the head, of a host that was lost. From any agent, of a child that must be.
struct LoseHost {
  HostId host = 0;
  std::string description{};
  static auto fields(auto& self) { return std::tie(self.host, self.description); }
};

// It is killed unless it ends within limits::kStopGrace. For a fault it is killed at once.
struct EndWorker {
  WorkerId worker = 0;
  std::string reason{};
  bool fault = false;
  static auto fields(auto& self) { return std::tie(self.worker, self.reason, self.fault); }
};

// The run ends because the driver wants it to.
struct Goodbye {};

// Answered by a Census and then a Survey. See CallInspector::survey.
struct AskSurvey {
  std::vector<CallId> wanted{};
  static auto fields(auto& self) { return std::tie(self.wanted); }
};

// The driver also sends a Census unasked, when a pool or a queue opens and before a pool closes.
struct AskCensus {};

struct Survey {
  std::vector<CallSurvey> calls{};
  static auto fields(auto& self) { return std::tie(self.calls); }
};

// See Outbox::probe.
struct Probe {
  CallId about = 0;
  std::vector<WorkerId> workers{};
  static auto fields(auto& self) { return std::tie(self.about, self.workers); }
};

struct WorkerExited {
  WorkerId worker = 0;
  Exit exit{};
  static auto fields(auto& self) { return std::tie(self.worker, self.exit); }
};

struct Probed {
  CallId about = 0;
  static auto fields(auto& self) { return std::tie(self.about); }
};

// The agent has had SIGTERM, so its host will go within the grace period.
struct Leaving {};

// The agent's connection to its parent has ended, though the host's others may not have.
struct LostParent {
  std::uint32_t connection = 0;  // how many SetParent it has had
  static auto fields(auto& self) { return std::tie(self.connection); }
};

using ToAgent = std::variant<Greet, StartWorker, EndWorker, Probe, Survey, Goodbye, Proceed, AddHost, Placed,
                             LoseHost, Census, AddChild, SetParent, SendJournals>;
using FromAgent = std::variant<WorkerExited, Probed, AskSurvey, Leaving, AskCensus, LoseHost, LostParent>;

// A packet is a frame's body with its type as the last byte.
template <class Variant>
sys::Packet to_packet(const Variant& message, std::vector<sys::Fd> fds = {}) {
  wire::Frame frame = wire::encode(message);
  frame.body.push_back(static_cast<char>(frame.type));
  return {.bytes = std::move(frame.body), .fds = std::move(fds)};
}

template <class Variant>
Variant from_packet(const sys::Packet& packet) {
  if (packet.bytes.empty()) throw Error("a packet is empty");
  wire::Frame frame;
  frame.type = static_cast<std::uint8_t>(packet.bytes.back());
  frame.body = packet.bytes;
  return wire::decode<Variant>(frame);
}

}  // namespace shoal::rpc
