#pragma once

#include <deque>
#include <memory>
#include <thread>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/transfer/connection.h"

namespace shoal::transfer {

// What an end sends and gets over its connections, other than statuses. These run on the I/O loop's thread.
// `peer` is a place among the ends of the other side. An Error breaks that peer's connection.
class IoHandler : public Interface {
 public:
  // Gives the connections what is due.
  virtual void load() = 0;
  // Where a message's body goes. If this is null, it is dropped.
  virtual std::byte* place_for(std::size_t peer, const Message& message) = 0;
  // Once the body is whole.
  virtual void take(std::size_t peer, const Message& message) = 0;
};

// The thread that serves an end's connections for the length of a push. It tells the peers each status that
// the end publishes, notes theirs, and rings the end's bell. A peer that is cut off shows as having given up.
class IoLoop : NonCopyable {
 public:
  // A connection is null where the peer is on this host.
  IoLoop(std::shared_ptr<const EndMemory> own, RoundId round,
         std::vector<std::shared_ptr<Connection>> connections, std::shared_ptr<IoHandler> handler);
  // Gives the peers a moment to hear that this end has ended. No tensor is touched afterwards.
  ~IoLoop();

  void wake() const { wake_.raise(); }

 private:
  void run();
  void tell_status();
  void serve(std::size_t peer, short events, bool look_for_silence);
  void receive(std::size_t peer);
  void receive_status(std::size_t peer, Connection::Got got);
  void break_off(Connection& connection, std::string_view reason) const;

  std::shared_ptr<const EndMemory> own_;
  RoundId round_;
  std::vector<std::shared_ptr<Connection>> connections_;
  std::shared_ptr<IoHandler> handler_;
  std::vector<Status> arriving_;  // by peer
  std::deque<Status> told_;       // connections point into it
  std::uint64_t told_version_ = 0;
  bool has_told_samples_ = false;
  bool has_ended_ = false;
  sys::Event wake_;
  std::atomic<bool> is_stopping_ = false;
  std::thread thread_;
};

}  // namespace shoal::transfer
