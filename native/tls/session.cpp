#include "tls/session.h"

#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "base/system.h"

namespace kvxferd {
namespace {

// RFC 8446, section 5.5, allows AES-GCM 2^24.5 records under one key. A data connection can send
// that many in minutes, and OpenSSL does not count them. A new key costs microseconds, so we take
// one far sooner.
constexpr uint32_t kRecordsPerKey = 4096;

}  // namespace

TlsSession::TlsSession(const TlsContext& context, bool accepts)
    : openssl_(context.openssl_),
      ssl_(openssl_->SSL_new(context.context_.get()), openssl_->SSL_free),
      network_(nullptr, openssl_->BIO_free) {
  bio_st *inner = nullptr, *outer = nullptr;
  if (!ssl_ || openssl_->BIO_new_bio_pair(&inner, kBufferBytes, &outer, kBufferBytes) != 1) {
    throw TlsError("TLS: " + openssl_->take_error());
  }
  network_.reset(outer);
  openssl_->SSL_set_bio(ssl_.get(), inner, inner);
  (accepts ? openssl_->SSL_set_accept_state : openssl_->SSL_set_connect_state)(ssl_.get());
}

TlsSession::Awaits TlsSession::handshake(int socket) {
  for (;;) {
    openssl_->ERR_clear_error();
    const int result = openssl_->SSL_do_handshake(ssl_.get());
    const int error = openssl_->SSL_get_error(ssl_.get(), result);
    if (result != 1 && error != kSSL_ERROR_WANT_READ && error != kSSL_ERROR_WANT_WRITE)
      fail(socket);
    if (!flush(socket)) {
      if (errno == EAGAIN) return Awaits::kWritable;
      throw_errno("TLS handshake");
    }
    if (result == 1) return Awaits::kNothing;
    if (error == kSSL_ERROR_WANT_WRITE) continue;
    const ssize_t got = fill(socket);
    if (got == 0) throw TlsError("TLS: the peer closed the connection during the handshake");
    if (got < 0 && errno == EAGAIN) return Awaits::kReadable;
    if (got < 0) throw_errno("TLS handshake");
  }
}

ssize_t TlsSession::send(int socket, std::span<const std::byte> bytes) {
  if (sealed_bytes_ == 0) seal(socket, bytes.first(std::min(bytes.size(), kBatchBytes)));
  return flush(socket) ? std::exchange(sealed_bytes_, 0) : -1;
}

ssize_t TlsSession::receive(int socket, std::span<std::byte> room) {
  size_t filled = 0;
  openssl_->ERR_clear_error();
  while (filled < room.size()) {
    const size_t size = std::min(room.size() - filled, kRecordBytes);
    const int result = openssl_->SSL_read(ssl_.get(), room.data() + filled, size);
    if (result > 0) {
      filled += result;
      continue;
    }
    const int error = openssl_->SSL_get_error(ssl_.get(), result);
    if (error == kSSL_ERROR_ZERO_RETURN) break;
    if (error != kSSL_ERROR_WANT_READ) fail(socket);
    if (filled > 0) break;
    // An end without TLS's closing alert needs no check: messages and frames say their length.
    if (const ssize_t got = fill(socket); got <= 0) return got;
  }
  return filled;
}

// The outgoing buffer is empty here and holds a whole batch, so OpenSSL never has to wait.
void TlsSession::seal(int socket, std::span<const std::byte> bytes) {
  openssl_->ERR_clear_error();
  if (records_under_key_ >= kRecordsPerKey) {
    if (openssl_->SSL_key_update(ssl_.get(), kSSL_KEY_UPDATE_NOT_REQUESTED) != 1) fail(socket);
    records_under_key_ = 0;
  }
  const int result = openssl_->SSL_write(ssl_.get(), bytes.data(), bytes.size());
  if (result <= 0) fail(socket);
  sealed_bytes_ = result;
  records_under_key_ += (sealed_bytes_ + kRecordBytes - 1) / kRecordBytes;
}

// Returns false, with errno set, if the socket did not take everything.
bool TlsSession::flush(int socket) {
  char* data = nullptr;
  for (int size; (size = openssl_->BIO_nread0(network_.get(), &data)) > 0;) {
    const ssize_t sent = ::send(socket, data, size, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) return false;
    openssl_->BIO_nread(network_.get(), &data, sent);
  }
  return true;
}

// As recv(2), into the incoming buffer. OpenSSL has emptied that before it asks for more.
ssize_t TlsSession::fill(int socket) {
  char* room = nullptr;
  const int size = openssl_->BIO_nwrite0(network_.get(), &room);
  if (size <= 0) fail(socket);
  const ssize_t got = recv(socket, room, size, MSG_DONTWAIT);
  if (got > 0) openssl_->BIO_nwrite(network_.get(), &room, got);
  return got;
}

void TlsSession::fail(int socket) {
  std::string problem = "TLS: " + openssl_->take_error();
  if (const long verdict = openssl_->SSL_get_verify_result(ssl_.get()); verdict != kX509_V_OK) {
    problem += std::string(": ") + openssl_->X509_verify_cert_error_string(verdict);
  }
  flush(socket);  // the alert, so that the peer can name the cause too
  throw TlsError(problem);
}

}  // namespace kvxferd
