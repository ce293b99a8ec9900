#include "shoal/wire/object_manager.h"

#include <algorithm>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "shoal/memory/fetch.h"
#include "shoal/sys/thread.h"

namespace shoal::wire {
namespace {

constexpr const char* kEnded = "this value was left on another host, and the cluster has stopped";
constexpr std::uint32_t kRoot = 0;  // the driver's host

BlobName name_in(const BlobRef& ref) {
  return {.host = ref.host, .is_shared = ref.is_shared, .number = ref.extent.offset, .size = ref.extent.size};
}

}  // namespace

ObjectManager::ObjectManager(std::uint32_t host, std::shared_ptr<memory::Allocator> allocator,
                             Connect connect, std::size_t most_on_demand)
    : host_(host),
      allocator_(std::move(allocator)),
      peers_(std::move(connect), most_on_demand),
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
  if (tasks_.empty()) wake_.raise();
  tasks_.push_back(std::move(task));
  return true;
}

void ObjectManager::name_host(std::uint32_t host, std::string name) {
  post([this, host, name = std::move(name)] { names_[host] = name; });
}

void ObjectManager::add_peer(std::uint32_t host, sys::Socket socket, Duration patience) {
  Owner& owner = *this;
  post([this, host, connection = std::make_shared<BulkConnection>(owner, host, std::move(socket), patience)] {
    peers_.add(host, connection, false);
  });
  const std::scoped_lock lock(mutex_);
  given_up_.erase(host);
}

void ObjectManager::add_neighbour(std::uint32_t host, sys::Socket socket) {
  Owner& owner = *this;
  const auto connection = std::make_shared<BulkConnection>(owner, host, std::move(socket), Duration::max());
  post([this, host, connection] {
    std::vector<PartRequest> unanswered = peers_.drop_neighbour(host);
    peers_.add(host, connection, true);
    ask_again(std::move(unanswered));
  });
}

void ObjectManager::drop_neighbour(std::uint32_t host) {
  post([this, host] { ask_again(peers_.drop_neighbour(host)); });
}

void ObjectManager::set_parent(std::uint32_t host) {
  post([this, host] {
    const std::optional<std::uint32_t> earlier = std::exchange(parent_, host);
    if (earlier && earlier != host) ask_again(peers_.drop_neighbour(*earlier));  // it may be frozen
  });
}

void ObjectManager::give_up_on(std::uint32_t host, std::string why) {
  post([this, host, why = std::move(why)] { ask_elsewhere(host, peers_.drop(host), why); });
  const std::scoped_lock lock(mutex_);
  given_up_.insert(host);
}

BlobRef ObjectManager::offer(const memory::Blob& blob) {
  const std::scoped_lock lock(mutex_);
  // A whole mirror stands in for an original that is gone.
  const auto* mirrored = dynamic_cast<const MirroredBlob*>(blob.lease().get());
  if (mirrored != nullptr && !(mirrored->is_here() && given_up_.contains(mirrored->ref().host))) {
    return {.extent = mirrored->ref().extent,
            .host = mirrored->ref().host,
            .is_shared = static_cast<std::uint8_t>(mirrored->note_offered() > limits::kDirectReaders)};
  }
  sweep();
  std::uint64_t& number = numbers_[blob.lease().get()];
  const auto known = offered_.find(number);
  const bool is_new = known == offered_.end() || known->second.expired();
  if (is_new) offered_.emplace(number = ++last_number_, blob.lease());
  return {.extent = {.offset = number, .size = blob.size()},
          .host = host_,
          .is_shared = static_cast<std::uint8_t>(!is_new && host_ == kRoot)};
}

memory::Blob ObjectManager::mirror(std::shared_ptr<FramedLink> link, const BlobRef& ref) {
  const std::pair key(ref.host, ref.extent.offset);
  std::shared_ptr<const MirroredBlob> blob;
  {
    const std::scoped_lock lock(mutex_);
    blob = mirrors_[key].blob.lock();
  }
  if (blob) {
    const Borrowed given_back_at_once(std::move(link), ref, allocator_->file(), {});
    return memory::Blob(std::move(blob));
  }
  const auto post_fetch = [self = shared_from_this()](std::shared_ptr<const MirroredBlob> wanted,
                                                      memory::Ranges ranges, const memory::Fetched& done) {
    const auto task = [objects = self.get(), wanted = std::move(wanted), ranges = std::move(ranges), done] {
      objects->fetch(wanted, ranges, done);
    };
    if (!self->post(task)) done(kEnded);
  };
  blob = std::make_shared<MirroredBlob>(std::move(link), ref, mirror_of(name_in(ref), true), post_fetch);
  const std::scoped_lock lock(mutex_);
  mirrors_[key].blob = blob;
  return memory::Blob(blob);
}

std::shared_ptr<Mirror> ObjectManager::mirror_of(const BlobName& blob, bool makes) {
  const std::scoped_lock lock(mutex_);
  sweep();
  std::weak_ptr<Mirror>& known = mirrors_[{blob.host, blob.number}].mirror;
  std::shared_ptr<Mirror> mirror = known.lock();
  if (mirror && mirror->extent().size != blob.size) throw Error("a value was named with two sizes");
  if (!mirror && makes) known = mirror = std::make_shared<Mirror>(*allocator_, blob.size);
  return mirror;
}

void ObjectManager::sweep() {
  if (offered_.size() + mirrors_.size() < sweep_at_) return;
  std::erase_if(offered_, [](const auto& entry) { return entry.second.expired(); });
  std::erase_if(mirrors_, [](const auto& entry) { return entry.second.mirror.expired(); });
  std::erase_if(numbers_, [this](const auto& entry) { return !offered_.contains(entry.second); });
  sweep_at_ = 2 * (offered_.size() + mirrors_.size() + 1);
}

memory::Blob ObjectManager::find(std::uint64_t number) {
  const std::scoped_lock lock(mutex_);
  const auto found = offered_.find(number);
  return found == offered_.end() ? memory::Blob() : memory::Blob(found->second.lock());
}

void ObjectManager::fetch(const std::shared_ptr<const MirroredBlob>& blob, const memory::Ranges& ranges,
                          memory::Fetched done) {
  const BlobName name = name_in(blob->ref());
  // Every reader wants a payload's start, or all of it. Any other range is some rank's own rows.
  const bool others_want_it = name.is_shared != 0 && ranges.size() == 1 && ranges.front().offset == 0;
  fill(blob->mirror(), name, blob->mirror()->await(ranges, std::move(done)),
       name.host == kRoot || others_want_it, blob);
}

void ObjectManager::fill(const std::shared_ptr<Mirror>& mirror, const BlobName& blob,
                         const memory::Ranges& parts, bool by_tree,
                         const std::shared_ptr<const MirroredBlob>& loan) {
  for (const memory::Extent part : parts) {
    ask({.blob = blob,
         .part = part,
         .by_tree = by_tree,
         .mirror = mirror,
         .room = [mirror, part] { return mirror->room_for(part); },
         .done = [mirror, part, loan](const std::string& trouble) { mirror->note_outcome(part, trouble); }});
  }
}

void ObjectManager::forward(const BlobName& blob, memory::Extent part, BulkConnection::Answer answer) {
  std::shared_ptr<Mirror> mirror;
  try {
    mirror = mirror_of(blob, blob.is_shared != 0);
  } catch (const Error&) {
    answer({});
    return;
  }
  if (!mirror) {
    pass_through(blob, part, std::move(answer));
    return;
  }
  const auto done = [mirror, part, answer = std::move(answer)](const std::string& trouble) {
    memory::View view = trouble.empty() ? mirror->view(part) : memory::View();
    view.owner = std::make_shared<std::pair<decltype(mirror), decltype(view.owner)>>(mirror, view.owner);
    answer(std::move(view));
  };
  const memory::Ranges absent = mirror->await({part}, done);
  fill(mirror, blob, absent, true, nullptr);
  kept_.push_back({.mirror = std::move(mirror),
                   .added_bytes = absent.empty() ? 0 : part.size,
                   .until = Clock::now() + limits::kMirrorLinger});
  kept_bytes_ += kept_.back().added_bytes;
}

// What only one host wants is here only while it is on its way.
void ObjectManager::pass_through(const BlobName& blob, memory::Extent part, BulkConnection::Answer answer) {
  const auto buffer = std::make_shared<memory::View>();
  ask({.blob = blob,
       .part = part,
       .by_tree = true,
       .room = [this, buffer, part] { return *buffer = allocator_->allocate(part.size).view(); },
       .done = [buffer, answer = std::move(answer)](
                   const std::string& trouble) { answer(trouble.empty() ? *buffer : memory::View()); }});
}

Time ObjectManager::release_kept() {
  const Time now = Clock::now();
  for (; !kept_.empty(); kept_.pop_front()) {
    if (now < kept_.front().until && kept_bytes_ <= limits::kLingeringBytes) return kept_.front().until;
    kept_bytes_ -= kept_.front().added_bytes;
  }
  return kNever;
}

std::uint32_t ObjectManager::next_hop(const PartRequest& request) const {
  const std::uint32_t source = request.blob.host;
  // The driver carries no other host's data.
  const bool goes_up = request.by_tree && parent_ && *parent_ != kRoot && peers_.is_neighbour(*parent_);
  return goes_up && !peers_.is_neighbour(source) ? *parent_ : source;
}

void ObjectManager::ask(PartRequest request) {
  const std::uint32_t host = next_hop(request);
  peers_.ask(host, std::move(request));
}

void ObjectManager::ask_again(std::vector<PartRequest> requests) {
  for (PartRequest& request : requests) ask(std::move(request));
}

void ObjectManager::ask_elsewhere(std::uint32_t host, std::vector<PartRequest> requests,
                                  const std::string& why) {
  const std::string trouble = trouble_with(host, why);
  for (PartRequest& request : requests) {
    if (next_hop(request) == host) {
      request.done(trouble);
    } else {
      ask(std::move(request));
    }
  }
}

void ObjectManager::on_refused(std::uint32_t host, PartRequest request) {
  if (host == request.blob.host) {
    // A reader holds the original through the links, so that goes only when its host has closed them.
    request.done(trouble_with(host, "it is leaving the run"));
  } else {
    request.by_tree = false;
    ask(std::move(request));
  }
}

void ObjectManager::on_broken(BulkPeers::Broken broken) {
  if (broken.is_damaged) {  // which no retry may hide
    for (const PartRequest& request : broken.unanswered) {
      const std::string trouble = trouble_with(request.blob.host, broken.why);
      if (request.mirror) request.mirror->note_damage(trouble);
      request.done(trouble);
    }
  } else if (broken.was_neighbour) {  // it may only have moved in the tree
    ask_again(std::move(broken.unanswered));
  } else {
    ask_elsewhere(broken.host, std::move(broken.unanswered), broken.why);
  }
}

std::string ObjectManager::trouble_with(std::uint32_t host, const std::string& why) {
  return concat(memory::kOnLostHost, names_[host], " could not be read: ", why);
}

void ObjectManager::run() {
  sys::Poller poller;
  for (bool is_last = false; !is_last;) {
    poller.watch(wake_.fd().get());
    poller.wait(std::min(peers_.prepare(poller), release_kept()));
    for (BulkPeers::Broken& broken : peers_.move(poller)) on_broken(std::move(broken));
    if (!poller.was_ready(wake_.fd().get())) continue;

    wake_.clear();
    std::unique_lock lock(mutex_);
    const std::vector tasks = std::exchange(tasks_, {});
    is_last = is_stopped_;
    lock.unlock();
    for (const auto& task : tasks) task();
  }
  for (const PartRequest& request : peers_.drop_all()) request.done(kEnded);
  kept_.clear();
}

}  // namespace shoal::wire
