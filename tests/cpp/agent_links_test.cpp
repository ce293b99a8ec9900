// The links of an agents' tree, in one thread, with steps, losses and moves in any order.
#include <memory>

#include "shoal/agent/parent_link.h"
#include "shoal/agent/remote_agents.h"
#include "shoal/base/text.h"
#include "support.h"

namespace shoal::agent {
namespace {

class Tree {
 public:
  static constexpr rpc::HostId kHosts = 8;

  explicit Tree(test::Random& random) : random_(&random) {
    for (rpc::HostId host = 1; host <= kHosts; ++host) {
      hosts_.emplace(host, std::make_unique<Host>(host, console_));
      head_.add(host, concat(host), now_);
      move(host);
    }
  }

  void do_anything() {
    const auto entry = std::next(hosts_.begin(), static_cast<long>(random_->between(0, hosts_.size() - 1)));
    if (random_->one_in(4)) {
      say(entry->first, *entry->second);
    } else if (random_->one_in(200) && hosts_.size() > 2) {
      lose(entry->first);
    } else if (random_->one_in(100)) {
      move(entry->first);  // as after a false alarm
    } else if (random_->one_in(8) && !orders_.empty()) {
      obey_next();
    } else if (random_->one_in(kHosts)) {
      step_head();
    } else {
      step(*entry->second);
    }
  }

  void settle_and_check() {
    while (!orders_.empty()) obey_next();
    head_.ask(false, now_);
    for (int round = 0; round < 100; ++round) {
      for (const auto& [number, host] : hosts_) step(*host);
      step_head();
    }
    EXPECT_EQ(head_.present(), hosts_.size());
    for (const auto& [number, host] : hosts_) {
      SCOPED_TRACE(number);
      EXPECT_FALSE(host->link.ending());
      EXPECT_EQ(shown_[number], host->said);
      EXPECT_TRUE(host->link.is_all_received());
      EXPECT_EQ(host->link.notice().status, 1);
      EXPECT_LT(std::chrono::abs(host->link.clock_offset().value_or(Duration::max())),
                std::chrono::minutes(1));
    }
  }

 private:
  struct Host {
    Host(rpc::HostId number, Console& console) : children(console), link(number, children) {}

    ChildLinks children;
    ParentLink link;
    rpc::HostId parent = 0;
    std::string said;
  };

  struct Order {
    rpc::HostId to;
    rpc::HostId other;
    sys::Fd socket;
  };

  // To a host with a lower number, so that there is no loop. Each end hears of it in its own time.
  void move(rpc::HostId child) {
    auto above = hosts_.find(child);
    for (std::size_t steps = random_->between(1, 2); steps > 0 && above != hosts_.end(); --steps)
      above = above == hosts_.begin() ? hosts_.end() : std::prev(above);
    const rpc::HostId parent = hosts_.at(child)->parent = above == hosts_.end() ? 0 : above->first;
    auto [upper, lower] = sys::socket_pair();
    orders_.push_back({.to = parent, .other = child, .socket = std::move(upper)});
    orders_.push_back({.to = child, .other = parent, .socket = std::move(lower)});
    if (random_->one_in(2)) std::swap(orders_.back(), orders_[orders_.size() - 2]);
  }

  void obey_next() {
    Order order = std::move(orders_.front());
    orders_.pop_front();
    if (order.to == 0) {
      heads_children_.add(order.other, std::move(order.socket));
    } else if (hosts_.contains(order.to) && order.other > order.to) {
      hosts_.at(order.to)->children.add(order.other, std::move(order.socket));
    } else if (hosts_.contains(order.to)) {
      hosts_.at(order.to)->link.connect(order.other, std::move(order.socket));
    }
  }

  void lose(rpc::HostId lost) {
    hosts_.erase(lost);
    head_.lose(lost, "was lost", now_);
    for (const auto& [number, host] : hosts_) {
      if (host->parent == lost) move(number);
    }
  }

  static void say(rpc::HostId number, Host& host) {
    const std::string text = concat(host.said.size());
    host.said += concat("[", number, "] | ", text, "\n");
    host.link.send(Lines{{{.source = {.mesh = "", .rank = number}, .text = text}}});
  }

  void step(Host& host) {
    host.link.read(now_ += limits::kParcelGathering / 4);
    host.link.flush(now_);
  }

  void step_head() {
    head_.read(now_);
    head_.do_housekeeping(now_);
    head_.flush();
  }

  test::Random* random_;
  Time now_ = Clock::now();
  std::map<rpc::HostId, std::string> shown_;
  Console console_{[this](int /*fd*/, std::string_view line) {
                     shown_[static_cast<rpc::HostId>(line[1] - '0')] += line;
                     return true;
                   },
                   false};
  ChildLinks heads_children_{console_};
  RemoteAgents head_{"", console_, heads_children_};
  std::map<rpc::HostId, std::unique_ptr<Host>> hosts_;
  std::deque<Order> orders_;
};

TEST(AgentLinks, EachSurvivorsWordsArriveOnceAndInOrder) {
  test::for_seeds(100, [](test::Random& random) {
    Tree tree(random);
    for (std::size_t steps = random.between(100, 1500); steps > 0; --steps) tree.do_anything();
    tree.settle_and_check();
  });
}

}  // namespace
}  // namespace shoal::agent
