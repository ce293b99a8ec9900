// What the driver and its agent say to each other, over a Unix socket.
#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "shoal/rpc/messages.h"
#include "shoal/rpc/sequencer.h"
#include "shoal/sys/process.h"
#include "shoal/sys/socket.h"
#include "shoal/wire/codec.h"

namespace shoal::rpc {

// The descriptors that a worker inherits, in this order from sys::kFirstInheritedFd.
enum class WorkerFd : std::uint8_t {
  kRecorder,
  kArena,
  kLink,
  kBellMemory,
  kBellEvent,
  kDriverBellMemory,
  kDriverBellEvent,
  kCount
};

// Comes with the driver's recorder memory.
struct Greet {
  std::uint16_t version = wire::kVersion;
  std::string folder{};
  static auto fields(auto& self) { return std::tie(self.version, self.folder); }
};

// Comes with the worker's descriptors.
struct StartWorker {
  WorkerId worker = 0;
  sys::Command command{};
  static auto fields(auto& self) {
    return std::tie(self.worker, self.command.arguments, self.command.environment, self.command.directory);
  }
};

// Kills it after limits::kStopGrace, or at once.
struct EndWorker {
  WorkerId worker = 0;
  bool at_once = false;
  static auto fields(auto& self) { return std::tie(self.worker, self.at_once); }
};

// See Sequencer::Outbox::probe.
struct Probe {
  CallId subject = 0;
  std::vector<WorkerId> workers{};
  static auto fields(auto& self) { return std::tie(self.subject, self.workers); }
};

struct WorkerStarted {
  WorkerId worker = 0;
  std::int32_t pid = 0;
  static auto fields(auto& self) { return std::tie(self.worker, self.pid); }
};

struct WorkerExited {
  WorkerId worker = 0;
  Exit exit{};
  static auto fields(auto& self) { return std::tie(self.worker, self.exit); }
};

struct Probed {
  CallId subject = 0;
  static auto fields(auto& self) { return std::tie(self.subject); }
};

using ToAgent = std::variant<Greet, StartWorker, EndWorker, Probe>;
using FromAgent = std::variant<WorkerStarted, WorkerExited, Probed>;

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
