#include "shoal/base/json.h"

namespace shoal {

void JsonObject::write(std::string_view text) {
  fields_ += '"';
  for (const char letter : printable(text)) {
    if (letter == '\n') {
      fields_ += "\\n";
    } else if (letter == '\t') {
      fields_ += "\\t";
    } else {
      if (letter == '"' || letter == '\\') fields_ += '\\';
      fields_ += letter;
    }
  }
  fields_ += '"';
}

}  // namespace shoal
