#include "tls/context.h"

#include <stdexcept>

namespace kvxferd {
namespace {

// OpenSSL's default suites, with the fastest first.
constexpr char kSuites[] =
    "TLS_AES_128_GCM_SHA256:TLS_AES_256_GCM_SHA384:TLS_CHACHA20_POLY1305_SHA256";

}  // namespace

TlsContext::TlsContext(std::shared_ptr<OpenSsl> openssl)
    : openssl_(std::move(openssl)),
      context_(openssl_->SSL_CTX_new(openssl_->TLS_method()), openssl_->SSL_CTX_free) {
  const OpenSsl& api = *openssl_;
  ssl_ctx_st* const context = context_.get();
  require(context != nullptr);
  require(api.SSL_CTX_ctrl(context, kSSL_CTRL_SET_MIN_PROTO_VERSION, kTLS1_3_VERSION, nullptr));
  require(api.SSL_CTX_set_ciphersuites(context, kSuites));
  api.SSL_CTX_set_verify(context, kSSL_VERIFY_PEER | kSSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  // So that an intermediate authority can be trusted without everything else under its root.
  require(
      api.X509_STORE_set_flags(api.SSL_CTX_get_cert_store(context), kX509_V_FLAG_PARTIAL_CHAIN));
  // A resumed session would skip the check of its certificate.
  require(api.SSL_CTX_set_num_tickets(context, 0));
  // Otherwise an encrypted key makes OpenSSL wait for a passphrase at the terminal.
  api.SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });
  api.ERR_clear_error();
}

void TlsContext::use_certificate(const std::string& path) {
  require(openssl_->SSL_CTX_use_certificate_chain_file(context_.get(), path.c_str()) == 1);
}

void TlsContext::use_key(const std::string& path) {
  ssl_ctx_st* const context = context_.get();
  require(openssl_->SSL_CTX_use_PrivateKey_file(context, path.c_str(), kSSL_FILETYPE_PEM) == 1);
  require(openssl_->SSL_CTX_check_private_key(context) == 1);
}

void TlsContext::trust(const std::string& path) {
  require(openssl_->SSL_CTX_load_verify_locations(context_.get(), path.c_str(), nullptr) == 1);
}

void TlsContext::require(bool succeeded) const {
  if (!succeeded) throw std::invalid_argument(openssl_->take_error());
}

}  // namespace kvxferd
