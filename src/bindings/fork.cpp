#include "bindings/fork.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <list>
#include <unordered_set>
#include <vector>

#include "bindings/bindings.h"
#include "shoal/base/error.h"
#include "shoal/sys/poller.h"

namespace shoal::bindings {
namespace {

// The pins that were alive at a fork. The child holds a pipe's other end until it exits or execs.
struct Fork {
  sys::Fd pipe;
  std::vector<std::shared_ptr<Pin>> pins;
};

struct State {
  std::unordered_set<Pin*> pins;
  std::size_t pinned_bytes = 0;
  std::list<Fork> children;
  int childs_end = -1;
};

unsigned forks_deep = 0;
// Never destroyed, since arrays outlive static destructors. A child starts a new one.
State* state = nullptr;

void forget_ended_children() {
  std::erase_if(state->children,
                [](const Fork& child) { return sys::wait_for(child.pipe.get(), POLLHUP, Time::min()); });
}

void before_fork() {
  forget_ended_children();
  if (state->pins.empty()) return;
  // With no pipe to be had, the pins stay for good.
  Fork& child = state->children.emplace_back();
  for (Pin* pin : state->pins) {
    pin->copy_on_write();
    child.pins.push_back(pin->shared_from_this());
  }
  if (std::array<int, 2> ends{}; ::pipe2(ends.data(), O_CLOEXEC) == 0) {
    child.pipe = sys::Fd(ends[0]);
    state->childs_end = ends[1];
  }
}

void after_fork_in_parent() {
  if (state->childs_end >= 0) ::close(std::exchange(state->childs_end, -1));
}

void after_fork_in_child() {
  sys::Fd::close_all();
  state = new State;
  ++forks_deep;
}

}  // namespace

unsigned fork_depth() { return forks_deep; }

void refuse_in_fork() {
  throw Error(
      "this process is a fork, and Shoal's meshes and futures belong to its parent. Call them from there.");
}

bool Pin::has_room() {
  forget_ended_children();
  return state->pinned_bytes < limits::kPinnedBytes && state->pins.size() < limits::kPinnedPayloads;
}

Pin::Pin(const memory::Blob& blob, bool sole_reader)
    : view_(sole_reader ? blob.view() : blob.private_view()),
      lease_(blob.lease().get()),
      shared_(sole_reader) {
  state->pins.insert(this);
  state->pinned_bytes += bytes().size();
}

Pin::~Pin() {
  if (!view_.is_ours()) return;
  // The addresses are part of a window that later payloads are read through.
  invariant(!remapped_ || remap(sys::Mapping::Writes::kShared), "a window can be mapped as it was");
  state->pins.erase(this);
  state->pinned_bytes -= bytes().size();
}

bool Pin::remap(sys::Mapping::Writes writes) const {
  return sys::remap(bytes(), lease_->file().fd(), lease_->extent().offset, writes);
}

void Pin::copy_on_write() {
  if (shared_ && !remapped_) remapped_ = remap(sys::Mapping::Writes::kPrivate);
}

void bind_fork(nb::module_& /*module*/) {
  state = new State;
  nb::module_::import_("os").attr("register_at_fork")(
      "before"_a = nb::cpp_function(before_fork),
      "after_in_parent"_a = nb::cpp_function(after_fork_in_parent),
      "after_in_child"_a = nb::cpp_function(after_fork_in_child));
}

}  // namespace shoal::bindings
