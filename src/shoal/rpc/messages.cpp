#include "shoal/rpc/messages.h"

#include "shoal/base/text.h"

namespace shoal::rpc {

std::string call_name(CallId call) {
  const CallId count = call & ((CallId{1} << kCallCountBits) - 1);
  return caller_of(call) == kDriver ? concat("call ", count) : concat("call ", caller_of(call), ".", count);
}

std::string call_title(std::string_view method, CallId call) {
  return concat(method, "(), ", call_name(call));
}

}  // namespace shoal::rpc
