// TLS on one socket that never blocks, for one thread at a time.
//
// OpenSSL works on two buffers and never sees the socket. So one system call moves many records,
// and a session outlives the descriptor on which Python made its handshake.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <memory>
#include <span>
#include <stdexcept>

#include "tls/context.h"

namespace kvxferd {

struct TlsError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class TlsSession {
 public:
  enum class Awaits { kNothing, kReadable, kWritable };

  static constexpr size_t kRecordBytes = kSSL3_RT_MAX_PLAIN_LENGTH;
  static constexpr size_t kBatchBytes = 17 * kRecordBytes;    // two hold the largest frame
  static constexpr size_t kBufferBytes = kBatchBytes + 4096;  // with the records' overhead
  // A receive with this much room leaves nothing behind that polling the socket would miss.
  static constexpr size_t kReceiveBytesMax = kBufferBytes + kRecordBytes;

  TlsSession(const TlsContext& context, bool accepts);

  // Call it again once the socket is as it awaits.
  Awaits handshake(int socket);

  // As send(2) and recv(2), but a failure of TLS itself throws TlsError. Bytes count as sent only
  // when the socket has them, so after EAGAIN the next send must begin with the same ones.
  ssize_t send(int socket, std::span<const std::byte> bytes);
  ssize_t receive(int socket, std::span<std::byte> room);

 private:
  void seal(int socket, std::span<const std::byte> bytes);
  bool flush(int socket);
  ssize_t fill(int socket);
  [[noreturn]] void fail(int socket);

  const std::shared_ptr<const OpenSsl> openssl_;
  const std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::unique_ptr<bio_st, int (*)(bio_st*)> network_;  // the socket's end of the buffers
  size_t sealed_bytes_ = 0;                            // encrypted, and not yet reported as sent
  uint32_t records_under_key_ = 0;
};

}  // namespace kvxferd
