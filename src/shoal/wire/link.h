#pragma once

#include <cstdint>

#include "shoal/base/noncopyable.h"
#include "shoal/wire/frame.h"

namespace shoal::wire {

enum class Urgency : std::uint8_t {
  kWhenAwaited,  // wakes the peer only if one of its threads is waiting for frames
  kNow,
  kNever,  // it is read with the next frame that wakes the peer, or when this process has died
};

// An ordered, reliable stream of frames in each direction between two processes.
class Link : public Interface {
 public:
  // Never blocks, so a full link cannot deadlock two peers; the layer above bounds what it sends.
  // Attachments stay valid for the peer until it drops them, even if this process dies. Thread-safe.
  virtual void send(const Frame& frame, Urgency urgency) = 0;

  // Takes the next frame, if one has arrived, and moves what send() left waiting. Throws an Error if the
  // peer sent nonsense. One thread at a time.
  virtual bool receive(Frame& frame) = 0;

  // True while some of what was sent would be lost if this process ended. Thread-safe.
  [[nodiscard]] virtual bool has_unsent() const = 0;

  // Call when the peer has died, after its last frames were received. Frees all that it held.
  virtual void close() = 0;
};

}  // namespace shoal::wire
