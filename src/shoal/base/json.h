// Writes JSON. Nothing in the core reads it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "shoal/base/text.h"

namespace shoal {

class JsonObject {
 public:
  // Of what text() gave.
  static JsonObject from_text(std::string_view text) {
    JsonObject object;
    if (text.size() > 2) object.members_ = text.substr(1, text.size() - 2);
    return object;
  }

  template <class T>
  JsonObject& add(std::string_view key, const T& value) {
    members_ += concat(members_.empty() ? "\"" : ",\"", key, "\":", encode(value));
    return *this;
  }

  [[nodiscard]] std::string text() const { return concat("{", members_, "}"); }

 private:
  // Strings pass through printable(), so any bytes make valid JSON.
  static std::string encode(std::string_view text);
  static std::string encode(const JsonObject& object) { return object.text(); }

  template <class T>
    requires std::is_arithmetic_v<T>
  static std::string encode(T value) {
    if constexpr (std::is_same_v<T, bool>) return value ? "true" : "false";
    return std::to_string(value);
  }
  template <class T>
  static std::string encode(const std::optional<T>& value) {
    return value ? encode(*value) : "null";
  }
  template <class T>
  static std::string encode(const std::vector<T>& values) {
    std::string items;
    for (const T& value : values) items += concat(items.empty() ? "" : ",", encode(value));
    return concat("[", items, "]");
  }

  std::string members_;
};

}  // namespace shoal
