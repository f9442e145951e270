// A lossless code for bfloat16 KV, whose exponents are few. docs/protocol.md is the reference.
//
// Any bytes can be encoded. They go in chunks that fit the first-level cache, so the copy, the
// checksum and the code together take one pass through memory.
#pragma once

#include <optional>
#include <span>

#include "kernels/copy.h"
#include "kernels/exponents.h"

namespace kvxferd {

struct ChunkHeader {
  static constexpr size_t kBytesMax = SplitGroup::kCountMax * SplitGroup::kValueBytes;

  uint16_t bytes;     // when decoded
  uint16_t escapes;   // exponents that the three bits do not reach. Each has four more
  uint16_t literals;  // those that the four do not reach either. Each has a byte
  uint8_t base;
  uint8_t coded;  // or else the bytes follow as they are
};

class Encoder {
 public:
  // It continues `crc`, if there is one, over the bytes that it takes.
  Encoder(std::span<std::byte> room, std::optional<uint32_t> crc,
          const ExponentKernel& kernel = exponent_kernels().front())
      : room_(room), crc_(crc), kernel_(kernel) {}

  // Takes the source's next bytes, which are best of one plane and begin with a whole value.
  // Returns false if the room has run out. What it reads may change meanwhile.
  bool add(Source& source, size_t bytes);
  size_t size() const { return size_; }
  std::optional<uint32_t> crc() const { return crc_; }

 private:
  bool add_chunk(std::span<const std::byte> chunk);

  const std::span<std::byte> room_;
  std::optional<uint32_t> crc_;
  const ExponentKernel& kernel_;
  size_t size_ = 0;
};

// Returns whether `encoded` is well formed and fills `room` exactly. It writes nowhere else,
// whatever the bytes, and continues `crc`, if there is one, over what it writes.
bool decode(std::span<const std::byte> encoded, std::span<std::byte> room,
            std::optional<uint32_t>& crc,
            const ExponentKernel& kernel = exponent_kernels().front());

}  // namespace kvxferd
