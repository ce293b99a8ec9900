// OpenSSL, loaded when a link first needs it. So a build needs no headers, and one machine no library.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "shoal/base/noncopyable.h"
#include "shoal/sys/link_key.h"

namespace shoal::sys {

// The part of its interface that is used. It is the same in 1.1.1 and later versions.
class Libssl : NonCopyable {
  // Becomes whichever kind of function it initialises.
  struct Symbol {
    template <class Function>
    operator Function*() const {  // NOLINT(google-explicit-constructor)
      return reinterpret_cast<Function*>(address);
    }
    void* address;
  };

  [[nodiscard]] Symbol find(const char* name) const;

  void* library_;

 public:
  struct Bio;
  struct BioMethod;
  struct Cipher;
  struct Context;
  struct Digest;
  struct Method;
  struct Session;
  struct Ssl;

  using Byte = unsigned char;
  using UseSession = int(Ssl*, const Digest*, const Byte** identity, std::size_t* size, Session**);
  using FindSession = int(Ssl*, const Byte* identity, std::size_t size, Session**);

  // Held around every call. OpenSSL frees its tables as the process exits, while other threads still run, so
  // from then on this is false and no call may be made.
  class Use : NonCopyable {
   public:
    Use();
    ~Use();
    explicit operator bool() const { return is_allowed_; }

   private:
    bool is_allowed_;
  };

  // The first to load is kept for good. It is SHOAL_LIBSSL if that is set, or else `preferred`, one that this
  // process has already, or the system's. Throws an Error that says what to install.
  static const Libssl& load(const OpensslPaths& preferred = {});

  explicit Libssl(void* library) : library_(library) {}

  [[nodiscard]] OpensslPaths paths() const;
  // Of this thread's first error, and forgets them all, since Python's modules read the same queue.
  [[nodiscard]] std::string take_error() const;

  int (*init_ssl)(std::uint64_t options, const void* settings) = find("OPENSSL_init_ssl");
  unsigned long (*err_get_error)() = find("ERR_get_error");
  const char* (*err_reason_error_string)(unsigned long) = find("ERR_reason_error_string");
  void (*err_clear_error)() = find("ERR_clear_error");

  const Method* (*tls_method)() = find("TLS_method");
  Context* (*ctx_new)(const Method*) = find("SSL_CTX_new");
  long (*ctx_ctrl)(Context*, int command, long number, void*) = find("SSL_CTX_ctrl");
  std::uint64_t (*ctx_set_options)(Context*, std::uint64_t) = find("SSL_CTX_set_options");
  std::uint64_t (*ctx_clear_options)(Context*, std::uint64_t) = find("SSL_CTX_clear_options");
  int (*ctx_set_ciphersuites)(Context*, const char*) = find("SSL_CTX_set_ciphersuites");
  int (*ctx_set_num_tickets)(Context*, std::size_t) = find("SSL_CTX_set_num_tickets");
  void (*ctx_set_psk_use_session_callback)(Context*,
                                           UseSession*) = find("SSL_CTX_set_psk_use_session_callback");
  void (*ctx_set_psk_find_session_callback)(Context*,
                                            FindSession*) = find("SSL_CTX_set_psk_find_session_callback");

  Ssl* (*ssl_new)(Context*) = find("SSL_new");
  void (*ssl_free)(Ssl*) = find("SSL_free");
  void (*set_bio)(Ssl*, Bio* in, Bio* out) = find("SSL_set_bio");
  Bio* (*get_rbio)(const Ssl*) = find("SSL_get_rbio");
  void (*set_connect_state)(Ssl*) = find("SSL_set_connect_state");
  void (*set_accept_state)(Ssl*) = find("SSL_set_accept_state");
  void (*set_verify)(Ssl*, int mode, int (*judge)(int, void*)) = find("SSL_set_verify");
  int (*do_handshake)(Ssl*) = find("SSL_do_handshake");
  int (*session_reused)(const Ssl*) = find("SSL_session_reused");
  int (*key_update)(Ssl*, int kind) = find("SSL_key_update");
  int (*read)(Ssl*, void*, int) = find("SSL_read");
  int (*write)(Ssl*, const void*, int) = find("SSL_write");
  int (*pending)(const Ssl*) = find("SSL_pending");

  const Cipher* (*cipher_find)(Ssl*, const Byte* number) = find("SSL_CIPHER_find");
  Session* (*session_new)() = find("SSL_SESSION_new");
  void (*session_free)(Session*) = find("SSL_SESSION_free");
  int (*session_set1_master_key)(Session*, const Byte*, std::size_t) = find("SSL_SESSION_set1_master_key");
  int (*session_set_cipher)(Session*, const Cipher*) = find("SSL_SESSION_set_cipher");
  int (*session_set_protocol_version)(Session*, int) = find("SSL_SESSION_set_protocol_version");

  BioMethod* (*bio_meth_new)(int type, const char* name) = find("BIO_meth_new");
  int (*bio_meth_set_read)(BioMethod*, int (*)(Bio*, char*, int)) = find("BIO_meth_set_read");
  int (*bio_meth_set_write)(BioMethod*, int (*)(Bio*, const char*, int)) = find("BIO_meth_set_write");
  int (*bio_meth_set_ctrl)(BioMethod*, long (*)(Bio*, int, long, void*)) = find("BIO_meth_set_ctrl");
  Bio* (*bio_new)(const BioMethod*) = find("BIO_new");
  void (*bio_set_data)(Bio*, void*) = find("BIO_set_data");
  void* (*bio_get_data)(Bio*) = find("BIO_get_data");
  void (*bio_set_init)(Bio*, int) = find("BIO_set_init");
  void (*bio_set_flags)(Bio*, int) = find("BIO_set_flags");
  void (*bio_clear_flags)(Bio*, int) = find("BIO_clear_flags");
};

}  // namespace shoal::sys
