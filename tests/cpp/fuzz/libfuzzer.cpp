// libFuzzer's entry points. Usage: fuzzer --TARGET CORPUS [its own options], or with no arguments, the
// targets.
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>

#include "shoal/base/error.h"
#include "shoal/base/text.h"
#include "targets.h"

namespace {

void (*chosen)(std::string_view) = nullptr;

}  // namespace

// NOLINTBEGIN(readability-identifier-naming,readability-non-const-parameter,concurrency-mt-unsafe)
extern "C" int LLVMFuzzerInitialize(int* count, char*** words) {
  for (const shoal::fuzz::Target& target : shoal::fuzz::all_targets()) {
    if (*count == 1) std::cout << target.name << '\n';
    if (*count < 3 || (*words)[1] != "--" + target.name) continue;
    chosen = target.run;
    const std::filesystem::path corpus = (*words)[2];
    if (std::filesystem::is_regular_file(corpus)) continue;  // one input, to run again
    std::filesystem::create_directories(corpus);
    for (int number = 0; const std::string& seed : target.seeds)
      std::ofstream(corpus / shoal::concat("seed-", number++)) << seed;
  }
  if (chosen != nullptr) return 0;
  if (*count > 1)
    std::cerr << "Give --TARGET and a corpus or an input. With no arguments, this lists targets.\n";
  std::exit(*count > 1 ? 2 : 0);
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* bytes, std::size_t size) {
  try {
    chosen({reinterpret_cast<const char*>(bytes), size});
  } catch (const shoal::Error&) {  // NOLINT(bugprone-empty-catch): a refusal
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming,readability-non-const-parameter,concurrency-mt-unsafe)
