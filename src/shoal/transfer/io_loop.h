#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/sys/poller.h"
#include "shoal/transfer/connection.h"

namespace shoal::transfer {

using Connections = std::vector<std::shared_ptr<Connection>>;

// What an end sends and gets in one push, other than statuses. These run under the I/O loop's lock. `peer` is
// a place among the loop's connections. An Error breaks that peer's connection.
class IoHandler : public Interface {
 public:
  // Gives the connections what is due.
  virtual void load() = 0;
  // Where a message's body goes. If this is null, it is dropped.
  virtual std::byte* place_for(std::size_t peer, const Message& message) = 0;
  // Once the body is whole.
  virtual void take(std::size_t peer, const Message& message) = 0;
};

// The thread that serves an end's connections, in pushes and between them. It rings the end's bell when a
// peer's status changes. Thread-safe.
class IoLoop : NonCopyable {
 public:
  // What a peer is to get. It may be called on any thread, for as long as the loop lives.
  using SamplesFor = std::function<std::string(std::size_t peer)>;

  // A connection is null where there is no such peer on another host.
  IoLoop(std::shared_ptr<const EndMemory> own, Connections connections);
  ~IoLoop();

  // The peer is then told what it has missed.
  void open(std::size_t peer, sys::Socket socket);
  // Silent peers count as lost from here until end_round().
  void begin_round(RoundId round);
  // No tensor or ring is touched afterwards.
  void end_round();

  // `samples`, if any, are sent once in a round. A handler serves the rest of it: what that sends follows
  // this status, and it misses nothing that answers it.
  void tell(const Status& status, const SamplesFor& samples, std::shared_ptr<IoHandler> handler);
  // Gives the kernel a moment to take what is unsent, and then closes every connection for good.
  void stop();
  // Has the handler load the connections.
  void wake();
  // The same from the caller's thread, which spares a small push the wait for the loop's.
  void send_now();

 private:
  struct Told {
    Status status;
    SamplesFor samples;
  };

  void run();
  void serve(const sys::Poller& poller, Time& next_check);
  void load();
  void receive(std::size_t peer);
  // If it is open. An exception breaks it.
  template <class Work>
  void use(Connection* connection, const Work& work);
  [[nodiscard]] bool has_unsent() const;

  std::shared_ptr<const EndMemory> own_;
  Connections connections_;
  sys::Event wake_;
  std::mutex mutex_;  // over the connections and the rest
  std::optional<RoundId> round_;
  std::shared_ptr<IoHandler> handler_;
  std::array<std::optional<Told>, 2> told_;  // in the last two rounds, the latest last
  bool checks_silence_ = false;
  Time stop_at_ = kNever;
  std::thread thread_;
};

}  // namespace shoal::transfer
