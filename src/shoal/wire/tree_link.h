#pragma once

#include <memory>

#include "shoal/wire/framed_link.h"
#include "shoal/wire/object_manager.h"
#include "shoal/wire/tree_node.h"

namespace shoal::wire {

// The link between the driver and another host, whose bytes the tree of hosts carries. So a host between the
// two holds no loan, and its death frees nothing. An attachment travels as a reference, and its bytes go
// between object managers when they are asked for, so they never hold up a frame.
//
// What is sent with Urgency::kNever waits for the node's flush(). Close it before the node goes.
class TreeLink final : public FramedLink {
 public:
  // `host` is the number of the end that is not the driver's.
  TreeLink(TreeNode& node, std::uint32_t host, std::shared_ptr<ObjectManager> objects)
      : FramedLink(host), node_(&node), host_(host), objects_(std::move(objects)) {}

  // The body of a parcel of bytes, which receive() must use up before the next is given.
  void give(memory::Blob bytes) { arrived_ = std::move(bytes); }

 private:
  std::size_t write(std::string_view bytes, Urgency urgency) override;
  bool read_into(std::string& buffer) override;
  BlobRef describe(const memory::Blob& blob) override { return objects_->offer(blob); }
  memory::Blob borrow(const BlobRef& ref) override { return objects_->mirror(shared_from_this(), ref); }
  // Or each host would wake the driver for an argument that all were lent.
  [[nodiscard]] Urgency urgency_of_returns() const override { return Urgency::kWhenAwaited; }

  TreeNode* node_;
  std::uint32_t host_;
  std::shared_ptr<ObjectManager> objects_;
  memory::Blob arrived_;
};

}  // namespace shoal::wire
