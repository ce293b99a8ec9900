// Turns messages into frames and back. A message is a struct that lists its fields:
//
//   static auto fields(auto& self) { return std::tie(self.a, self.b); }
//
// Fields named `call` and `parent` go in the frame's header and are not listed. A message's type number is
// its place in a std::variant. Both ends are little-endian.
#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <variant>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/wire/frame.h"

namespace shoal::wire {

template <class T>
concept Scalar = std::is_arithmetic_v<T> || std::is_enum_v<T>;

template <class T>
concept Record = requires(T& value) { T::fields(value); };

class Writer {
 public:
  explicit Writer(Frame& frame) : frame_(&frame) {}

  template <Scalar T>
  void put(T value) {
    frame_->body.append(reinterpret_cast<const char*>(&value), sizeof value);
  }
  void put(std::string_view text) {
    put(static_cast<std::uint32_t>(text.size()));
    frame_->body.append(text);
  }
  void put(const memory::Blob& blob) {
    put(blob.lease() != nullptr);
    if (blob.lease()) {
      frame_->attachments.push_back(blob);
    } else {
      put(blob.heap_bytes());
    }
  }
  template <class T>
  void put(const std::vector<T>& values) {
    put(static_cast<std::uint32_t>(values.size()));
    for (const T& value : values) put(value);
  }
  template <class T>
  void put(const std::shared_ptr<const T>& value) {
    put(*value);
  }
  template <Record T>
  void put(const T& record) {
    std::apply([&](const auto&... field) { (put(field), ...); }, T::fields(record));
  }

 private:
  Frame* frame_;
};

// Throws an Error if the frame does not hold what is asked for.
class Reader {
 public:
  explicit Reader(Frame& frame) : frame_(&frame), left_(frame.body) {}

  template <Scalar T>
  void get(T& value) {
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
  }
  void get(bool& value) { value = take(1)[0] != 0; }
  void get(std::string& text) { text = take(count()); }
  void get(memory::Blob& blob) {
    if (take(1)[0] == 0) {
      blob = memory::Blob(std::string(take(count())));
    } else if (attachments_taken_ < frame_->attachments.size()) {
      blob = std::move(frame_->attachments[attachments_taken_++]);
    } else {
      throw Error("a frame lacks an attachment");
    }
  }
  template <class T>
  void get(std::vector<T>& values) {
    values.resize(count());
    for (T& value : values) get(value);
  }
  template <class T>
  void get(std::shared_ptr<const T>& value) {
    auto made = std::make_shared<T>();
    get(*made);
    value = std::move(made);
  }
  template <Record T>
  void get(T& record) {
    std::apply([&](auto&... field) { (get(field), ...); }, T::fields(record));
  }

 private:
  std::string_view take(std::size_t size) {
    if (size > left_.size()) throw Error("a frame is cut short");
    const std::string_view taken = left_.substr(0, size);
    left_.remove_prefix(size);
    return taken;
  }
  // Every element takes a byte or more, which bounds what a damaged count can allocate.
  std::size_t count() {
    std::uint32_t count = 0;
    get(count);
    if (count > left_.size()) throw Error("a frame is cut short");
    return count;
  }

  Frame* frame_;
  std::string_view left_;
  std::size_t attachments_taken_ = 0;
};

template <class... Messages>
Frame encode(const std::variant<Messages...>& any) {
  Frame frame;
  frame.type = static_cast<std::uint16_t>(any.index());
  std::visit(
      [&frame]<class Message>(const Message& message) {
        if constexpr (requires { message.call; }) frame.call = message.call;
        if constexpr (requires { message.parent; }) frame.parent = message.parent;
        if constexpr (Record<Message>) Writer(frame).put(message);
      },
      any);
  return frame;
}

template <class Variant, std::size_t Index = 0>
Variant decode(Frame& frame) {
  if constexpr (Index == std::variant_size_v<Variant>) {
    throw Error("a frame has an unknown type");
  } else {
    if (frame.type != Index) return decode<Variant, Index + 1>(frame);
    Variant any(std::in_place_index<Index>);
    auto& message = std::get<Index>(any);
    if constexpr (requires { message.call; }) message.call = frame.call;
    if constexpr (requires { message.parent; }) message.parent = frame.parent;
    if constexpr (Record<std::variant_alternative_t<Index, Variant>>) Reader(frame).get(message);
    return any;
  }
}

}  // namespace shoal::wire
