#pragma once

#include <memory>

#include "shoal/sys/stream.h"
#include "shoal/wire/framed_link.h"
#include "shoal/wire/object_manager.h"

namespace shoal::wire {

// A link between two hosts, over a connection that has had its handshake. An attachment travels as a
// reference, and its bytes go between object managers when they are asked for, so they never hold up a frame.
//
// Call receive() whenever the socket turns readable or writable.
class TcpLink final : public FramedLink {
 public:
  // `host` is the number of the end that is not the driver's.
  TcpLink(sys::Socket socket, std::uint32_t host, std::shared_ptr<ObjectManager> objects)
      : FramedLink(host), stream_(std::move(socket)), objects_(std::move(objects)) {}

  void close() override;

  [[nodiscard]] int fd() const { return stream_.fd(); }
  // True once receive() has seen the end of the stream.
  [[nodiscard]] bool has_ended() const { return has_ended_; }

 private:
  std::size_t write(std::string_view bytes, Urgency urgency) override;
  bool read_into(std::string& buffer) override;
  BlobRef describe(const memory::Blob& blob) override { return objects_->offer(blob); }
  memory::Blob borrow(const BlobRef& ref) override { return objects_->mirror(shared_from_this(), ref); }

  sys::Stream stream_;
  std::shared_ptr<ObjectManager> objects_;
  bool has_ended_ = false;
};

}  // namespace shoal::wire
