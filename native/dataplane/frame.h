// The frames on a data connection. docs/protocol.md is the reference for this format.
#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include "dataplane/common/plan.h"
#include "kernels/crc32c.h"

namespace kvxferd {

inline constexpr uint32_t kFrameMagic = 0x3158564B;       // "KVX1"
inline constexpr uint32_t kCompressedMagic = 0x315A564B;  // "KVZ1"
inline constexpr uint32_t kPiecesMax = 256;
inline constexpr uint32_t kPayloadBytesMax = 512 << 10;
// A frame by reference lists the sender's runs in place of their bytes.
inline constexpr uint32_t kRunsMax = 4096;
inline constexpr uint32_t kReferencedBytesMax = 2 << 20;

// Followed by the body: the pieces, then the payload.
struct FrameHeader {
  uint32_t magic;
  uint32_t pieces;
  uint32_t payload_bytes;
  uint32_t body_crc;
  uint64_t transfer;
  uint64_t attempt;
  uint64_t share;
  uint32_t control_entry;
  uint32_t header_crc;

  size_t pieces_bytes() const { return pieces * sizeof(Piece); }
  size_t frame_bytes() const { return sizeof(FrameHeader) + pieces_bytes() + payload_bytes; }
  uint32_t expected_header_crc() const { return crc32c(this, offsetof(FrameHeader, header_crc)); }
};

inline constexpr size_t kFrameBytesMax =
    sizeof(FrameHeader) + kPiecesMax * sizeof(Piece) + kPayloadBytesMax;

static_assert(std::endian::native == std::endian::little, "frames are little-endian");
static_assert(sizeof(FrameHeader) == 48 && sizeof(Piece) == 16 && sizeof(Run) == 16);
static_assert(kRunsMax * sizeof(Run) <= kPayloadBytesMax);

}  // namespace kvxferd
