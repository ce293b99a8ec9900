#include "shoal/sys/libssl.h"

#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

#include "shoal/base/error.h"
#include "shoal/base/text.h"

namespace shoal::sys {
namespace {

constexpr const char* kLibsslVariable = "SHOAL_LIBSSL";
constexpr std::array kLibsslNames{"libssl.so.3", "libssl.so.4", "libssl.so.1.1"};
constexpr std::uint64_t kInitWithErrorTexts = 0x00200002;  // OPENSSL_INIT_LOAD_SSL_ and _CRYPTO_STRINGS

std::atomic<int> libssl_users = 0;
std::atomic<bool> is_past_libssl = false;
pid_t loaded_by = 0;

// Registered after OpenSSL's own handler, so it runs before that. A fork has none of the counted threads.
void wait_for_libssl_users() {
  is_past_libssl = true;
  while (libssl_users > 0 && ::getpid() == loaded_by) std::this_thread::yield();
}

// A program with OpenSSL linked into it may export that copy, which libssl would then mix with its own
// libcrypto. Binding deeply prevents that, but it also goes past a replaced malloc, so it is not the rule.
void* open_apart(const std::string& name) {
  void* loaded = ::dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD);
  if (loaded != nullptr) return loaded;
  const bool has_another = ::dlsym(RTLD_DEFAULT, "OPENSSL_init_crypto") != nullptr;
  return ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL | (has_another ? RTLD_DEEPBIND : 0));
}

std::vector<std::string> libssl_candidates(const std::string& preferred) {
  const char* chosen = std::getenv(kLibsslVariable);  // NOLINT(concurrency-mt-unsafe): the core sets none
  if (chosen != nullptr && *chosen != '\0') return {chosen};
  std::vector<std::string> names;
  if (!preferred.empty()) names.push_back(preferred);
  for (const char* name : kLibsslNames) {
    if (::dlopen(name, RTLD_NOW | RTLD_NOLOAD) != nullptr) names.emplace_back(name);
  }
  names.insert(names.end(), kLibsslNames.begin(), kLibsslNames.end());
  return names;
}

const Libssl* load_any(const OpensslPaths& preferred) {
  std::string troubles;
  // First, since a private libssl may have no way to find it.
  if (!preferred.crypto.empty() && open_apart(preferred.crypto) == nullptr)
    troubles = concat("\n  ", ::dlerror());  // NOLINT(concurrency-mt-unsafe): it is per thread
  for (const std::string& name : libssl_candidates(preferred.ssl)) {
    try {
      void* library = open_apart(name);
      if (library == nullptr) throw Error(::dlerror());  // NOLINT(concurrency-mt-unsafe): it is per thread
      auto loaded = std::make_unique<Libssl>(library);
      if (loaded->init_ssl(kInitWithErrorTexts, nullptr) != 1) throw Error("it could not start");
      loaded_by = ::getpid();
      if (std::atexit(wait_for_libssl_users) != 0) throw std::bad_alloc();
      return loaded.release();
    } catch (const Error& error) {
      const std::string_view why = error.what();
      troubles += why.starts_with(name) ? concat("\n  ", why) : concat("\n  ", name, ": ", why);
    }
  }
  throw Error(concat("links between hosts need OpenSSL 1.1.1 or later, and none could be loaded:", troubles,
                     "\n  Install it (libssl3 with apt, openssl-libs with dnf, openssl with conda), or set ",
                     kLibsslVariable, " to the path of a libssl."));
}

}  // namespace

Libssl::Use::Use() {
  ++libssl_users;
  is_allowed_ = !is_past_libssl;  // NOLINT(cppcoreguidelines-prefer-member-initializer): after the count
  if (!is_allowed_) --libssl_users;
}

Libssl::Use::~Use() {
  if (is_allowed_) --libssl_users;
}

const Libssl& Libssl::load(const OpensslPaths& preferred) {
  static const Libssl* const loaded = load_any(preferred);
  return *loaded;
}

Libssl::Symbol Libssl::find(const char* name) const {
  void* address = ::dlsym(library_, name);
  if (address == nullptr) throw Error(concat("it has no ", name));
  return {address};
}

OpensslPaths Libssl::paths() const {
  const auto file_with = [](auto* function) {
    Dl_info found{};
    return ::dladdr(reinterpret_cast<void*>(function), &found) != 0 ? found.dli_fname : "";
  };
  return {.ssl = file_with(ssl_new), .crypto = file_with(bio_new)};
}

std::string Libssl::take_error() const {
  const char* reason = err_reason_error_string(err_get_error());
  err_clear_error();
  return reason != nullptr ? reason : "it ended the session";
}

}  // namespace shoal::sys
