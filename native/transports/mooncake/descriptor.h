// What crosses the socket in place of a frame. docs/protocol.md is the reference.
#pragma once

#include <array>

#include "dataplane/frame.h"

namespace kvxferd {

inline constexpr uint32_t kDescriptorMagic = 0x314D564B;  // "KVM1"
// The frames that one data connection may have described, and not yet heard to be read.
inline constexpr size_t kUnreadFramesMax = 4;

// Where a frame's body can be read.
struct Place {
  uint64_t address;
  std::array<char, 64> engine;  // "host:port", filled up with zeros
};

struct FrameDescriptor {
  uint32_t expected_crc() const { return crc32c(&place, sizeof place); }

  uint32_t magic;
  uint32_t crc;
  Place place;
  FrameHeader header;
};

static_assert(sizeof(FrameDescriptor) == 128);

}  // namespace kvxferd
