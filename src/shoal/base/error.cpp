#include "shoal/base/error.h"

#include <cstdlib>

#include "shoal/base/text.h"

namespace shoal {

void abort_on_bug(std::string_view broken, std::source_location where) {
  log(concat("this is a bug in Shoal: expected that ", broken, " (", where.file_name(), ":", where.line(),
             ")"));
  std::abort();
}

}  // namespace shoal
