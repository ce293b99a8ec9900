#include "shoal/wire/tree_node.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <span>
#include <utility>

#include "shoal/base/error.h"
#include "shoal/base/limits.h"
#include "shoal/base/ranges.h"

namespace shoal::wire {
namespace {

// A child's key in the epoll set is its number. No child is the root, so that stands for the parent.
constexpr std::uint32_t kParentKey = TreeNode::kRoot;
// Replies wait anew with each that joins them, up to this many times as long.
constexpr int kLongestGathering = 10;
// No run numbers as many, so this only bounds what a damaged route can allocate.
constexpr std::uint32_t kMostHosts = 1U << 22U;

// The lifeline knows, whichever connection is seen to end first: a host that was cut off closes them all.
bool has_timed_out(const sys::Fd& lifeline) {
  int error = 0;
  socklen_t size = sizeof error;
  ::getsockopt(lifeline.get(), SOL_SOCKET, SO_ERROR, &error, &size);
  return error != 0 && error != ECONNRESET && error != EPIPE;
}

}  // namespace

TreeNode::TreeNode(std::uint32_t host)
    : host_(host), epoll_(sys::check(::epoll_create1(EPOLL_CLOEXEC), "watch other hosts")) {
  if (host != kRoot) streams_.emplace_back(std::in_place);
}

// Connections

TreeNode::Hop TreeNode::open_hop(Neighbour neighbour, std::uint32_t key) {
  Hop hop{.host = neighbour.host,
          .move = neighbour.move,
          .lifeline = std::move(neighbour.lifeline),
          .socket = sys::PacketSocket(std::move(neighbour.socket))};
  subscribe(EPOLL_CTL_ADD, hop, key);
  return hop;
}

void TreeNode::subscribe(int operation, const Hop& hop, std::uint32_t key) const {
  epoll_event socket{.events = EPOLLIN | EPOLLOUT | EPOLLET, .data = {.u64 = 2 * std::uint64_t{key}}};
  epoll_event lifeline{.events = EPOLLRDHUP | EPOLLET, .data = {.u64 = socket.data.u64 + 1}};
  sys::check(::epoll_ctl(fd(), operation, hop.socket.fd(), &socket), "watch another host");
  sys::check(::epoll_ctl(fd(), operation, hop.lifeline.get(), &lifeline), "watch another host");
}

// Closing would not do these while a fork of this process still had the descriptors.
void TreeNode::close_hop(Hop& hop) const {
  subscribe(EPOLL_CTL_DEL, hop, 0);
  ::shutdown(hop.socket.fd(), SHUT_WR);
}

void TreeNode::set_parent(Neighbour parent) {
  const std::scoped_lock lock(mutex_);
  if (parent_) close_hop(*parent_);
  parent_ = open_hop(std::move(parent), kParentKey);
}

void TreeNode::add_child(Neighbour child) {
  const std::uint32_t host = child.host;
  drop_child(host);
  const std::scoped_lock lock(mutex_);
  children_.emplace(host, open_hop(std::move(child), host));
}

void TreeNode::drop_child(std::uint32_t host) {
  const std::scoped_lock lock(mutex_);
  if (auto child = children_.extract(host)) close_hop(child.mapped());
}

std::size_t TreeNode::beat() {
  const std::scoped_lock lock(mutex_);
  for (auto& [host, child] : children_) {
    if (!child.socket.has_unsent()) child.socket.send({.bytes = Batch().encode(), .fds = {}});
  }
  return parent_ && parent_->host != kRoot ? parent_->silent_beats++ : 0;
}

void TreeNode::close() {
  const std::scoped_lock lock(mutex_);
  for (auto& [host, child] : std::exchange(children_, {})) {
    flush(child);
    close_hop(child);
    childrens_lifelines_[host] = std::move(child.lifeline);
  }
  if (auto parent = std::exchange(parent_, std::nullopt)) {
    flush(*parent);
    close_hop(*parent);
    parents_lifeline_ = std::move(parent->lifeline);
  }
  streams_.clear();
}

std::vector<std::uint32_t> TreeNode::wait_for_children(Time deadline) {
  std::unique_lock lock(mutex_);
  const auto lifelines = std::exchange(childrens_lifelines_, {});
  lock.unlock();
  std::vector<std::uint32_t> late;
  for (const auto& [host, lifeline] : lifelines) {
    while (!sys::wait_for(lifeline.get(), POLLRDHUP, deadline)) {
      if (Clock::now() < deadline) continue;
      late.push_back(host);
      break;
    }
  }
  return late;
}

void TreeNode::hang_up() {
  const std::scoped_lock lock(mutex_);
  parents_lifeline_ = {};
}

// Sending

void TreeNode::open_stream(std::uint32_t host) {
  const std::scoped_lock lock(mutex_);
  streams_.resize(std::max<std::size_t>(streams_.size(), host + 1));
  streams_[host].emplace();
}

void TreeNode::close_stream(std::uint32_t host) {
  const std::scoped_lock lock(mutex_);
  if (host < streams_.size()) streams_[host].reset();
}

ParcelStream* TreeNode::stream_of(std::uint32_t host) {
  if (host_ != kRoot && host != host_) return nullptr;
  const std::size_t place = host - host_;
  return place < streams_.size() && streams_[place] ? &*streams_[place] : nullptr;
}

void TreeNode::set_route(const std::vector<std::uint32_t>& path) {
  const std::scoped_lock lock(mutex_);
  ParcelStream& stream = streams_.at(path.back()).value();
  post(stream, {.host = path.back(), .kind = Parcel::Kind::kRoute},
       memory::Blob(std::string(reinterpret_cast<const char*>(path.data()), path.size() * sizeof path[0])));
  resend(stream);
}

void TreeNode::send(Parcel parcel, const memory::Blob& body) {
  const std::scoped_lock lock(mutex_);
  if (ParcelStream* stream = stream_of(parcel.host)) post(*stream, parcel, body);
}

void TreeNode::post(ParcelStream& stream, Parcel parcel, const memory::Blob& body) {
  stream.stamp(parcel, body);
  host_ == kRoot ? pass_down(parcel, body) : pass_up(parcel, body);
}

void TreeNode::resend(const ParcelStream& stream) {
  for (const auto& [parcel, body] : stream.unconfirmed())
    host_ == kRoot ? pass_down(parcel, body) : pass_up(parcel, body);
}

// Both drop a parcel that has no way to go. It is sent again once the driver hears that the way is mended.
void TreeNode::pass_down(const Parcel& parcel, const memory::Blob& body) {
  if (parcel.kind == Parcel::Kind::kRoute) learn_route(parcel.host, body.heap_bytes());
  Hop* child = parcel.host < routes_.size() ? find_in(children_, routes_[parcel.host]) : nullptr;
  if (child == nullptr) return;
  has_unflushed_children_ = true;
  queue(*child, parcel, body);
}

void TreeNode::pass_up(const Parcel& parcel, const memory::Blob& body) {
  const bool has_more_to_come = parcel.has_replies() && replies_.count(parcel.call, parcel.ranks);
  if (!parent_) return;
  const bool can_wait =
      parcel.kind == Parcel::Kind::kConfirm || (parcel.can_wait != 0 && parcel.host != host_);
  if (!has_more_to_come && !can_wait) {
    replies_due_ = Time::min();
  } else if (replies_due_ != Time::min()) {
    const Time now = Clock::now();
    if (replies_due_ == kNever) gathering_ends_ = now + (kLongestGathering * limits::kSubtreeGathering);
    replies_due_ = std::min(now + limits::kSubtreeGathering, gathering_ends_);
  }
  queue(*parent_, parcel, body);
}

void TreeNode::learn_route(std::uint32_t host, std::string_view path) {
  std::vector<std::uint32_t> hosts(path.size() / sizeof(std::uint32_t));
  path.copy(reinterpret_cast<char*>(hosts.data()), hosts.size() * sizeof(std::uint32_t));
  const auto own = std::ranges::find(hosts, host_);
  if (hosts.end() - own < 2 || host >= kMostHosts) throw Error("a route does not lead through this host");
  routes_.resize(std::max<std::size_t>(routes_.size(), host + 1));
  routes_[host] = *(own + 1);
}

void TreeNode::queue(Hop& hop, const Parcel& parcel, const memory::Blob& body) {
  while (!hop.unsent.add(parcel, body)) flush(hop);
}

void TreeNode::flush(Hop& hop) {
  if (hop.unsent.size() > 0) hop.socket.send({.bytes = hop.unsent.encode(), .fds = {}});
}

Time TreeNode::flush() {
  const std::scoped_lock lock(mutex_);
  return flush_due();
}

Time TreeNode::flush_due() {
  if (std::exchange(has_unflushed_children_, false)) {
    for (auto& [host, child] : children_) flush(child);
  }
  if (replies_due_ == Time::min() || (replies_due_ != kNever && Clock::now() >= replies_due_)) {
    if (parent_) flush(*parent_);
    replies_due_ = kNever;
  }
  return replies_due_;
}

// Receiving

TreeNode::News TreeNode::read() {
  const std::scoped_lock lock(mutex_);
  std::array<epoll_event, 64> events{};
  const int count = ::epoll_wait(fd(), events.data(), events.size(), 0);
  News news;
  for (const epoll_event& event : std::span(events).first(static_cast<std::size_t>(std::max(0, count)))) {
    const auto key = static_cast<std::uint32_t>(event.data.u64 / 2);
    Hop* hop = key == kParentKey && parent_ ? &*parent_ : find_in(children_, key);
    if (hop == nullptr) continue;
    std::optional<Break> end = read(*hop, key, event.data.u64 % 2 == 1, news);
    if (!end) continue;
    close_hop(*hop);
    if (key == kParentKey) {
      parents_lifeline_ = std::move(hop->lifeline);
      parent_.reset();
      news.of_parent = std::move(end);
    } else {
      children_.erase(key);
      replies_.forget_all();
      news.of_children.push_back(std::move(*end));
    }
  }
  flush_due();  // so that the hosts below need not wait for this one's own workers
  return news;
}

std::optional<TreeNode::Break> TreeNode::read(Hop& hop, std::uint32_t key, bool has_lost_lifeline,
                                              News& news) {
  std::string trouble;
  try {
    for (std::size_t bytes = 0; auto packet = hop.socket.receive();) {
      hop.silent_beats = 0;
      bytes += packet->bytes.size();
      Batch batch = Batch::decode(std::move(packet->bytes));
      auto kept = batch.parcels().begin();
      for (const Parcel& parcel : batch.parcels()) {
        if (take(parcel, batch.body_of(parcel), key == kParentKey)) *kept++ = parcel;
      }
      batch.parcels().erase(kept, batch.parcels().end());
      if (!batch.parcels().empty()) news.arrivals.push_back(std::move(batch));
      if (bytes < limits::kBatchBytes) continue;
      subscribe(EPOLL_CTL_MOD, hop, key);  // it is ready again, after the others
      return std::nullopt;
    }
    hop.socket.flush();
    if (!hop.socket.closed() && !has_lost_lifeline) return std::nullopt;
    trouble = hop.socket.trouble();
  } catch (const Error& error) {
    trouble = error.what();
  }
  return Break{
      .host = hop.host, .move = hop.move, .is_silent = has_timed_out(hop.lifeline), .trouble = trouble};
}

bool TreeNode::take(const Parcel& parcel, const memory::Blob& body, bool is_from_parent) {
  if (is_from_parent && parcel.asks_for_replies() && !children_.empty())
    replies_.expect(parcel.call, parcel.ranks);
  if (host_ != kRoot && !(is_from_parent && parcel.host == host_)) {
    is_from_parent ? pass_down(parcel, body) : pass_up(parcel, body);
    return false;
  }
  ParcelStream* stream = stream_of(parcel.host);
  if (stream == nullptr) return false;
  const bool is_next = stream->accept(parcel, body);
  if (parcel.kind == Parcel::Kind::kRoute) resend(*stream);
  if (stream->owes_confirmation()) post(*stream, {.host = parcel.host, .kind = Parcel::Kind::kConfirm}, {});
  return is_next;
}

}  // namespace shoal::wire
