// Writes JSON. Nothing in the core reads it.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "shoal/base/text.h"

namespace shoal {

class JsonObject {
 public:
  // Of what text() gave.
  static JsonObject from_text(std::string_view text) {
    JsonObject object;
    if (text.size() > 2) object.fields_ = text.substr(1, text.size() - 2);
    return object;
  }

  template <class T>
  JsonObject& add(std::string_view key, const T& value) {
    fields_.append(fields_.empty() ? "\"" : ",\"").append(key).append("\":");
    write(value);
    return *this;
  }

  [[nodiscard]] std::string text() const { return concat("{", fields_, "}"); }

 private:
  // Strings pass through printable(), so any bytes make valid JSON.
  void write(std::string_view text);
  void write(const JsonObject& object) { fields_.append("{").append(object.fields_).append("}"); }

  template <class T>
    requires std::is_arithmetic_v<T>
  void write(T value) {
    if constexpr (std::is_same_v<T, bool>) {
      fields_ += value ? "true" : "false";
    } else {
      fields_ += std::to_string(value);
    }
  }
  template <class T>
  void write(const std::optional<T>& value) {
    if (value) {
      write(*value);
    } else {
      fields_ += "null";
    }
  }
  template <class... T>
  void write(const std::variant<T...>& value) {
    std::visit([this](const auto& held) { this->write(held); }, value);
  }
  template <class T>
  void write(const std::vector<T>& values) {
    fields_ += '[';
    for (const char* comma = ""; const T& value : values) {
      fields_ += std::exchange(comma, ",");
      write(value);
    }
    fields_ += ']';
  }

  std::string fields_;
};

}  // namespace shoal
