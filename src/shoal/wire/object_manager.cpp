#include "shoal/wire/object_manager.h"

#include <algorithm>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/memory/fetch.h"
#include "shoal/sys/thread.h"

namespace shoal::wire {
namespace {

constexpr const char* kEnded = "this value was left on another host, and the cluster has stopped";

}  // namespace

ObjectManager::ObjectManager(std::uint32_t host, std::shared_ptr<memory::Allocator> allocator,
                             Connect connect)
    : host_(host),
      allocator_(std::move(allocator)),
      connect_(std::move(connect)),
      thread_(sys::start_thread("shoal-objects", [this] { run(); })) {}

void ObjectManager::stop() {
  {
    const std::scoped_lock lock(mutex_);
    if (std::exchange(is_stopped_, true)) return;
  }
  wake_.raise();
  thread_.join();
}

bool ObjectManager::post(std::function<void()> task) {
  const std::scoped_lock lock(mutex_);
  if (is_stopped_) return false;
  tasks_.push_back(std::move(task));
  wake_.raise();
  return true;
}

void ObjectManager::name_host(std::uint32_t host, std::string name) {
  post([this, host, name = std::move(name)] { names_[host] = name; });
}

void ObjectManager::add_peer(std::uint32_t host, sys::Socket socket, Duration patience) {
  post([this, host, patience, socket = std::make_shared<sys::Socket>(std::move(socket))] {
    connections_.emplace_back(host, std::move(*socket), patience,
                              [this](std::uint64_t number) { return find(number); });
    if (const auto waiting = connecting_.extract(host)) {
      for (const Mirror::Order& order : waiting.mapped()) take(order);
    }
  });
}

void ObjectManager::add_neighbour(std::uint32_t host, sys::Socket socket) {
  post([this, host] {
    if (std::ranges::count(connections_, host, &BulkConnection::host) > 0) fail(host, "it has moved");
  });
  add_peer(host, std::move(socket));
}

void ObjectManager::drop_neighbour(std::uint32_t host) {
  post([this, host] { fail(host, "it has gone"); });
}

void ObjectManager::set_parent(std::uint32_t host) {
  post([this, host] { parent_ = host; });
}

void ObjectManager::give_up_on(std::uint32_t host, std::string why) {
  post([this, host, why = std::move(why)] { fail(host, why); });
  const std::scoped_lock lock(mutex_);
  given_up_.insert(host);
}

BlobRef ObjectManager::offer(const memory::Blob& blob) {
  const std::scoped_lock lock(mutex_);
  // A whole mirror stands in for an original that is gone.
  const auto* mirror = dynamic_cast<const Mirror*>(blob.lease().get());
  if (mirror != nullptr && !(mirror->is_here() && given_up_.contains(mirror->ref().host)))
    return {.extent = mirror->ref().extent, .host = mirror->ref().host};
  sweep();
  std::uint64_t& number = numbers_[blob.lease().get()];
  if (const auto known = offered_.find(number); known == offered_.end() || known->second.expired())
    offered_.emplace(number = ++last_number_, blob.lease());
  return {.extent = {.offset = number, .size = blob.size()}, .host = host_};
}

memory::Blob ObjectManager::mirror(std::shared_ptr<FramedLink> link, const BlobRef& ref) {
  const std::pair key(ref.host, ref.extent.offset);
  std::shared_ptr<const Mirror> mirror;
  {
    const std::scoped_lock lock(mutex_);
    sweep();
    mirror = mirrors_[key].lock();
  }
  if (mirror) {
    const Borrowed given_back_at_once(std::move(link), ref, allocator_->file(), {});
    return memory::Blob(std::move(mirror));
  }
  const auto post_order = [self = shared_from_this()](const Mirror::Order& order) {
    if (!self->post([objects = self.get(), order] { objects->take(order); })) order.done(kEnded);
  };
  mirror = std::make_shared<Mirror>(std::move(link), ref, allocator_->set_aside(ref.extent.size),
                                    allocator_->file(), post_order);
  const std::scoped_lock lock(mutex_);
  mirrors_[key] = mirror;
  return memory::Blob(mirror);
}

void ObjectManager::sweep() {
  if (offered_.size() + mirrors_.size() < sweep_at_) return;
  const auto is_expired = [](const auto& entry) { return entry.second.expired(); };
  std::erase_if(offered_, is_expired);
  std::erase_if(mirrors_, is_expired);
  std::erase_if(numbers_, [this](const auto& entry) { return !offered_.contains(entry.second); });
  sweep_at_ = 2 * (offered_.size() + mirrors_.size() + 1);
}

memory::Blob ObjectManager::find(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  const auto found = offered_.find(number);
  return found == offered_.end() ? memory::Blob() : memory::Blob(found->second.lock());
}

void ObjectManager::take(const Mirror::Order& order) {
  const std::uint32_t host = order.mirror->ref().host;
  const auto connection = std::ranges::find(connections_, host, &BulkConnection::host);
  if (connection != connections_.end()) {
    for (const memory::Extent part : order.mirror->take(order)) connection->ask(order.mirror, part);
    return;
  }
  std::vector<Mirror::Order>& waiting = connecting_[host];
  waiting.push_back(order);
  if (waiting.size() == 1) connect_(host);
}

void ObjectManager::fail(std::uint32_t host, const std::string& why) {
  const std::string trouble = concat(memory::kOnLostHost, names_[host], " could not be read: ", why);
  std::erase_if(connections_, [&](BulkConnection& connection) {
    if (connection.host() == host) connection.fail(trouble);
    return connection.host() == host;
  });
  if (const auto waiting = connecting_.extract(host)) {
    for (const Mirror::Order& order : waiting.mapped()) order.done(trouble);
  }
}

void ObjectManager::run() {
  sys::Poller poller;
  for (bool is_last = false; !is_last;) {
    poller.watch(wake_.fd().get());
    for (const BulkConnection& connection : connections_) connection.watch(poller);
    const bool is_owed = std::ranges::any_of(connections_, &BulkConnection::is_owed);
    poller.wait(is_owed ? Clock::now() + limits::kHousekeeping : kNever);

    std::map<std::uint32_t, std::string> broken;
    for (BulkConnection& connection : connections_) {
      try {
        if (poller.was_ready(connection.fd())) {
          connection.move();
        } else {
          connection.check_for_silence();
        }
      } catch (const Error& error) {
        broken.emplace(connection.host(), error.what());
      }
    }
    for (const auto& [host, why] : broken) fail(host, why);
    if (!poller.was_ready(wake_.fd().get())) continue;

    wake_.clear();
    std::unique_lock lock(mutex_);
    const std::vector tasks = std::exchange(tasks_, {});
    is_last = is_stopped_;
    lock.unlock();
    for (const auto& task : tasks) task();
  }
  for (BulkConnection& connection : std::exchange(connections_, {})) connection.fail(kEnded);
  for (const auto& [host, orders] : std::exchange(connecting_, {})) {
    for (const Mirror::Order& order : orders) order.done(kEnded);
  }
}

}  // namespace shoal::wire
