#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <thread>
#include <unordered_map>

#include "shoal/wire/bulk_peers.h"
#include "shoal/wire/mirror.h"

namespace shoal::wire {

// Moves large blobs between hosts, on a thread and connections of its own. It serves this host's blobs, and
// keeps one mirror of each of another's, so a blob's bytes reach a host once however many read them there.
//
// The driver's blobs, and others that many hosts read, are asked of the parent, which passes them down as
// they come. The parent holds no loan, so whatever it cannot give can still be had from the blob's own host.
//
// Thread-safe. Make it with std::make_shared.
class ObjectManager final : public std::enable_shared_from_this<ObjectManager>, BulkConnection::Owner {
 public:
  // Asks for add_peer() or give_up_on() of a host.
  using Connect = BulkPeers::Connect;

  ObjectManager(std::uint32_t host, std::shared_ptr<memory::Allocator> allocator, Connect connect,
                std::size_t most_on_demand = limits::kBulkPeers);
  ~ObjectManager() override { stop(); }

  // Its owner calls this. Later fetches fail.
  void stop();

  void name_host(std::uint32_t host, std::string name);
  // A connection that either end wanted, and may close. With no `patience`, its owner is the one who notices
  // silence.
  void add_peer(std::uint32_t host, sys::Socket socket, Duration patience = Duration::max());
  // A standing connection, to this host's parent or a child. It replaces an earlier one of that host.
  void add_neighbour(std::uint32_t host, sys::Socket socket);
  // For one that has gone or moved, but is not known to be lost.
  void drop_neighbour(std::uint32_t host);
  // The one before is dropped as a neighbour.
  void set_parent(std::uint32_t host);
  // Fails the fetches of that host's blobs that are under way. `why` follows the host's name.
  void give_up_on(std::uint32_t host, std::string why);

  // The blob can be fetched for as long as something here holds it.
  BlobRef offer(const memory::Blob& blob);
  memory::Blob mirror(std::shared_ptr<FramedLink> link, const BlobRef& ref);

 private:
  struct Mirrored {
    std::weak_ptr<Mirror> mirror;
    std::weak_ptr<const MirroredBlob> blob;
  };

  // Holds a mirror for the children that have yet to ask.
  struct Kept {
    std::shared_ptr<Mirror> mirror;
    std::uint64_t added_bytes = 0;
    Time until;
  };

  [[nodiscard]] std::uint32_t own_host() const override { return host_; }
  memory::Blob find(std::uint64_t number) override;
  void forward(const BlobName& blob, memory::Extent part, BulkConnection::Answer answer) override;
  void on_refused(std::uint32_t host, PartRequest request) override;

  // False once it has stopped.
  bool post(std::function<void()> task);
  void run();
  void sweep();
  // Null if there is none and none is to be made. Throws an Error if there is no room.
  std::shared_ptr<Mirror> mirror_of(const BlobName& blob, bool makes);

  void fetch(const std::shared_ptr<const MirroredBlob>& blob, const memory::Ranges& ranges,
             memory::Fetched done);
  void fill(const std::shared_ptr<Mirror>& mirror, const BlobName& blob, const memory::Ranges& parts,
            bool by_tree, const std::shared_ptr<const MirroredBlob>& loan);
  void pass_through(const BlobName& blob, memory::Extent part, BulkConnection::Answer answer);
  Time release_kept();

  [[nodiscard]] std::uint32_t next_hop(const PartRequest& request) const;
  void ask(PartRequest request);
  void ask_again(std::vector<PartRequest> requests);
  // Fails those that only `host` could have answered.
  void ask_elsewhere(std::uint32_t host, std::vector<PartRequest> requests, const std::string& why);
  void on_broken(BulkPeers::Broken broken);
  std::string trouble_with(std::uint32_t host, const std::string& why);

  std::uint32_t host_;
  std::shared_ptr<memory::Allocator> allocator_;
  sys::Event wake_;

  // No blob is dropped while this is held.
  std::mutex mutex_;
  std::vector<std::function<void()>> tasks_;
  bool is_stopped_ = false;
  std::unordered_map<const memory::Lease*, std::uint64_t> numbers_;
  std::unordered_map<std::uint64_t, std::weak_ptr<const memory::Lease>> offered_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, Mirrored> mirrors_;
  std::set<std::uint32_t> given_up_;
  std::uint64_t last_number_ = 0;
  std::size_t sweep_at_ = 0;

  // The thread's own.
  std::map<std::uint32_t, std::string> names_;
  std::optional<std::uint32_t> parent_;
  BulkPeers peers_;
  std::deque<Kept> kept_;
  std::uint64_t kept_bytes_ = 0;
  std::thread thread_;
};

}  // namespace shoal::wire
