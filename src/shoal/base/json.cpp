#include "shoal/base/json.h"

namespace shoal {

void JsonObject::write(std::string_view text) {
  members_ += '"';
  for (const char letter : printable(text)) {
    if (letter == '\n') {
      members_ += "\\n";
    } else if (letter == '\t') {
      members_ += "\\t";
    } else {
      if (letter == '"' || letter == '\\') members_ += '\\';
      members_ += letter;
    }
  }
  members_ += '"';
}

}  // namespace shoal
