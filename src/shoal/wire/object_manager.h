#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <thread>
#include <unordered_map>

#include "shoal/base/noncopyable.h"
#include "shoal/wire/bulk_connection.h"

namespace shoal::wire {

// Moves large blobs between hosts, on a thread and connections of its own. It serves this host's blobs, and
// keeps one mirror of each of another's, so a blob's bytes reach a host once however many read them there.
//
// Thread-safe. Make it with std::make_shared.
class ObjectManager : public std::enable_shared_from_this<ObjectManager>, NonCopyable {
 public:
  // Asks for add_peer() or give_up_on() of a host.
  using Connect = std::function<void(std::uint32_t host)>;

  ObjectManager(std::uint32_t host, std::shared_ptr<memory::Allocator> allocator, Connect connect);
  ~ObjectManager() { stop(); }

  // Its owner calls this. Later fetches fail.
  void stop();

  void name_host(std::uint32_t host, std::string name);
  // With no `patience`, its owner is the one who notices silence.
  void add_peer(std::uint32_t host, sys::Socket socket, Duration patience = Duration::max());
  // A standing connection, to this host's parent or a child. It replaces an earlier one of that host.
  void add_neighbour(std::uint32_t host, sys::Socket socket);
  // For one that has gone or moved, but is not known to be lost.
  void drop_neighbour(std::uint32_t host);
  // The neighbour that is asked for the driver's blobs.
  void set_parent(std::uint32_t host);
  // Fails the fetches from that host that are under way. `why` follows the host's name.
  void give_up_on(std::uint32_t host, std::string why);

  // The blob can be fetched for as long as something here holds it.
  BlobRef offer(const memory::Blob& blob);
  memory::Blob mirror(std::shared_ptr<FramedLink> link, const BlobRef& ref);

 private:
  // False once it has stopped.
  bool post(std::function<void()> task);
  void run();
  void take(const Mirror::Order& order);
  void fail(std::uint32_t host, const std::string& why);
  memory::Blob find(std::uint64_t number);
  void sweep();

  std::uint32_t host_;
  std::shared_ptr<memory::Allocator> allocator_;
  Connect connect_;
  sys::Event wake_;

  // No blob is dropped while this is held.
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  bool is_stopped_ = false;
  std::unordered_map<const memory::Lease*, std::uint64_t> numbers_;
  std::unordered_map<std::uint64_t, std::weak_ptr<const memory::Lease>> offered_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, std::weak_ptr<const Mirror>> mirrors_;
  std::set<std::uint32_t> given_up_;
  std::uint64_t last_number_ = 0;
  std::size_t sweep_at_ = 0;

  // The thread's own.
  std::map<std::uint32_t, std::string> names_;
  std::uint32_t parent_ = 0;
  std::list<BulkConnection> connections_;
  std::map<std::uint32_t, std::vector<Mirror::Order>> connecting_;
  std::thread thread_;
};

}  // namespace shoal::wire
