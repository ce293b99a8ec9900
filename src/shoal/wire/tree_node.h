#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "shoal/base/noncopyable.h"
#include "shoal/sys/socket.h"
#include "shoal/wire/parcel.h"
#include "shoal/wire/reply_count.h"

namespace shoal::wire {

// A host's place in the tree of hosts: its connections to its parent and its children. It passes on the
// parcels of the hosts below it, and ends its own streams. At the root, which is the driver's host, all
// streams end.
//
// It never blocks, and calls nothing outside itself. Thread-safe.
class TreeNode : NonCopyable {
 public:
  static constexpr std::uint32_t kRoot = 0;

  // Of the parent or a child.
  struct Neighbour {
    std::uint32_t host = 0;
    std::uint32_t move = 0;  // counts the child's parents, so that news of an old connection is known as such
    sys::Fd lifeline{};      // carries nothing, so that it fails only when a kernel stops answering
    sys::Socket socket{};
  };

  // The end of a connection.
  struct Break {
    std::uint32_t host = 0;
    std::uint32_t move = 0;
    bool is_silent = false;  // the other kernel has stopped answering
    std::string trouble{};   // if it sent nonsense
    static auto fields(auto& self) { return std::tie(self.host, self.move, self.is_silent, self.trouble); }
  };

  struct News {
    std::vector<Batch> arrivals{};  // the next parcels of the streams that end here
    std::vector<Break> of_children{};
    std::optional<Break> of_parent{};
  };

  explicit TreeNode(std::uint32_t host);

  // Each replaces an earlier one.
  void set_parent(Neighbour parent);
  void add_child(Neighbour child);
  void drop_child(std::uint32_t host);

  // At the root. A path goes from the root to a host, whose unconfirmed parcels are then sent again both
  // ways.
  void open_stream(std::uint32_t host);
  void set_route(const std::vector<std::uint32_t>& path);
  void close_stream(std::uint32_t host);

  // It waits for flush().
  void send(Parcel parcel, const memory::Blob& body = {});
  // Returns when to come again, since replies wait for the rest of their call's.
  Time flush();
  // Whenever fd() is readable.
  News read();
  [[nodiscard]] int fd() const { return epoll_.get(); }

  // Tells the children that this host's process runs. Returns for how many beats its parent has not.
  std::size_t beat();

  // Only the lifelines stay.
  void close();
  // After that. Returns the children that have not hung up by the deadline.
  std::vector<std::uint32_t> wait_for_children(Time deadline);
  void hang_up();

 private:
  struct Hop {
    std::uint32_t host;
    std::uint32_t move;
    sys::Fd lifeline;
    sys::PacketSocket socket;
    Batch unsent{};
    std::size_t silent_beats = 0;
  };

  Hop open_hop(Neighbour neighbour, std::uint32_t key);
  void close_hop(Hop& hop) const;
  void subscribe(int operation, const Hop& hop, std::uint32_t key) const;
  std::optional<Break> read(Hop& hop, std::uint32_t key, bool has_lost_lifeline, News& news);
  // False unless it is for this host's owner.
  bool take(const Parcel& parcel, const memory::Blob& body, bool is_from_parent);
  // Null unless it ends here.
  ParcelStream* stream_of(std::uint32_t host);
  void post(ParcelStream& stream, Parcel parcel, const memory::Blob& body);
  void resend(const ParcelStream& stream);
  void pass_down(const Parcel& parcel, const memory::Blob& body);
  void pass_up(const Parcel& parcel, const memory::Blob& body);
  void learn_route(std::uint32_t host, std::string_view path);
  static void queue(Hop& hop, const Parcel& parcel, const memory::Blob& body);
  static void flush(Hop& hop);
  Time flush_due();

  std::uint32_t host_;
  sys::Fd epoll_;

  std::mutex mutex_;
  std::optional<Hop> parent_;
  std::map<std::uint32_t, Hop> children_;
  // Both are by host, and in a row since a call to all goes through them.
  std::vector<std::uint32_t> routes_;  // the child that leads to it, or kRoot if it is not below this one
  std::vector<std::optional<ParcelStream>> streams_;  // but for the root, only this host's own, at 0
  ReplyCount replies_;
  Time replies_due_ = kNever;
  Time gathering_ends_ = kNever;
  bool has_unflushed_children_ = false;
  sys::Fd parents_lifeline_;
  std::map<std::uint32_t, sys::Fd> childrens_lifelines_;
};

}  // namespace shoal::wire
