// The part of OpenSSL (1.1.1 and 3) that we call. It is loaded at run time, so the project builds
// without its headers; tests/peers/test_credentials.py holds these declarations to them.
#pragma once

#include <cstddef>
#include <string>

#include "base/library.h"

struct bio_st;
struct ssl_ctx_st;
struct ssl_method_st;
struct ssl_st;
struct x509_store_ctx_st;
struct x509_store_st;

// clang-format off
#define KVXFERD_OPENSSL_FUNCTIONS(X)                                                        \
  X(BIO_free, int(bio_st*))                                                                 \
  X(BIO_new_bio_pair, int(bio_st**, size_t, bio_st**, size_t))                              \
  X(BIO_nread, int(bio_st*, char**, int))                                                   \
  X(BIO_nread0, int(bio_st*, char**))                                                       \
  X(BIO_nwrite, int(bio_st*, char**, int))                                                  \
  X(BIO_nwrite0, int(bio_st*, char**))                                                      \
  X(ERR_clear_error, void())                                                                \
  X(ERR_get_error, unsigned long())                                                         \
  X(ERR_reason_error_string, const char*(unsigned long))                                    \
  X(SSL_CTX_check_private_key, int(const ssl_ctx_st*))                                      \
  X(SSL_CTX_ctrl, long(ssl_ctx_st*, int, long, void*))                                      \
  X(SSL_CTX_free, void(ssl_ctx_st*))                                                        \
  X(SSL_CTX_get_cert_store, x509_store_st*(const ssl_ctx_st*))                              \
  X(SSL_CTX_load_verify_locations, int(ssl_ctx_st*, const char*, const char*))              \
  X(SSL_CTX_new, ssl_ctx_st*(const ssl_method_st*))                                         \
  X(SSL_CTX_set_ciphersuites, int(ssl_ctx_st*, const char*))                                \
  X(SSL_CTX_set_default_passwd_cb, void(ssl_ctx_st*, int (*)(char*, int, int, void*)))      \
  X(SSL_CTX_set_num_tickets, int(ssl_ctx_st*, size_t))                                      \
  X(SSL_CTX_set_verify, void(ssl_ctx_st*, int, int (*)(int, x509_store_ctx_st*)))           \
  X(SSL_CTX_use_PrivateKey_file, int(ssl_ctx_st*, const char*, int))                        \
  X(SSL_CTX_use_certificate_chain_file, int(ssl_ctx_st*, const char*))                      \
  X(SSL_do_handshake, int(ssl_st*))                                                         \
  X(SSL_free, void(ssl_st*))                                                                \
  X(SSL_get_error, int(const ssl_st*, int))                                                 \
  X(SSL_get_verify_result, long(const ssl_st*))                                             \
  X(SSL_key_update, int(ssl_st*, int))                                                      \
  X(SSL_new, ssl_st*(ssl_ctx_st*))                                                          \
  X(SSL_read, int(ssl_st*, void*, int))                                                     \
  X(SSL_set_accept_state, void(ssl_st*))                                                    \
  X(SSL_set_bio, void(ssl_st*, bio_st*, bio_st*))                                           \
  X(SSL_set_connect_state, void(ssl_st*))                                                   \
  X(SSL_write, int(ssl_st*, const void*, int))                                              \
  X(TLS_method, const ssl_method_st*())                                                     \
  X(X509_STORE_set_flags, int(x509_store_st*, unsigned long))                               \
  X(X509_verify_cert_error_string, const char*(long))

// Each is named with a k in front, since OpenSSL's own are macros.
#define KVXFERD_OPENSSL_CONSTANTS(X)        \
  X(SSL_CTRL_SET_MIN_PROTO_VERSION, 123)    \
  X(SSL_ERROR_WANT_READ, 2)                 \
  X(SSL_ERROR_WANT_WRITE, 3)                \
  X(SSL_ERROR_ZERO_RETURN, 6)               \
  X(SSL_FILETYPE_PEM, 1)                    \
  X(SSL_KEY_UPDATE_NOT_REQUESTED, 0)        \
  X(SSL_VERIFY_FAIL_IF_NO_PEER_CERT, 2)     \
  X(SSL_VERIFY_PEER, 1)                     \
  X(SSL3_RT_MAX_PLAIN_LENGTH, 16384)        \
  X(TLS1_3_VERSION, 0x0304)                 \
  X(X509_V_FLAG_PARTIAL_CHAIN, 0x80000)     \
  X(X509_V_OK, 0)
// clang-format on

namespace kvxferd {

#define X(name, value) inline constexpr int k##name = value;
KVXFERD_OPENSSL_CONSTANTS(X)
#undef X

struct OpenSsl {
  // `path` is libssl, or a library that is linked against it.
  explicit OpenSsl(const std::string& path) : library(path, "it cannot serve for TLS") {}

  // The first of this thread's errors, which is the cause of the others. Clears them all.
  std::string take_error() const {
    const char* const reason = ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    return reason == nullptr ? "OpenSSL gives no reason" : reason;
  }

  template <typename Signature>
  using Function = Signature*;

  const Library library;
#define X(name, signature)         \
  const Function<signature> name = \
      reinterpret_cast<Function<signature>>(library.required(#name).address);
  KVXFERD_OPENSSL_FUNCTIONS(X)
#undef X
};

}  // namespace kvxferd
