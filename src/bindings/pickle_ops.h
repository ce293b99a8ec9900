#pragma once

#include <cstdint>

namespace shoal::bindings {

// Python's pickletools module documents these.
enum class PickleOp : std::uint8_t {
  kProto = 0x80,
  kFrame = 0x95,
  kStop = '.',
  kMark = '(',
  kNone = 'N',
  kTrue = 0x88,
  kFalse = 0x89,
  kInt1 = 'K',
  kInt2 = 'M',
  kInt4 = 'J',
  kLong = 0x8a,
  kFloat = 'G',
  kShortText = 0x8c,
  kText = 0x8d,
  kShortBytes = 'C',
  kBytes = 0x8e,
  kTuple = 't',
  kList = 'l',
  kDict = 'd',
  kEmptyList = ']',
  kAppends = 'e',
  kEmptyDict = '}',
  kSetItems = 'u',
  kGlobal = 0x93,
  kReduce = 'R',
  kNextBuffer = 0x97,
  kMemoize = 0x94,
  kShortGet = 'h',
  kGet = 'j',
};

}  // namespace shoal::bindings
