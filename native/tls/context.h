// One daemon's certificate and the authorities that it trusts: TLS 1.3 only, and always mutual.
#pragma once

#include <memory>
#include <string>

#include "tls/openssl.h"

namespace kvxferd {

class TlsContext {
 public:
  explicit TlsContext(std::shared_ptr<OpenSsl> openssl);

  // Each reads a PEM file, or throws std::invalid_argument. The key comes after the certificate.
  void use_certificate(const std::string& path);
  void use_key(const std::string& path);
  void trust(const std::string& path);

 private:
  friend class TlsSession;

  void require(bool succeeded) const;

  const std::shared_ptr<const OpenSsl> openssl_;
  const std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

}  // namespace kvxferd
