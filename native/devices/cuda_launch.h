// The host's part of a launch of cuda_kernel.h: its arguments before, and the checksum after. Pure.
#pragma once

#include <algorithm>
#include <cstring>

#include "devices/cuda_kernel.h"
#include "devices/device.h"

namespace kvxferd::cuda_kernel {

constexpr u32 share_of(u32 bytes) {
  const u32 rounds = (bytes + kBlocksMax * kRoundBytes - 1) / (kBlocksMax * kRoundBytes);
  return std::max(rounds, kWordsInFlight) * kRoundBytes;
}

constexpr u32 blocks_for(u32 bytes) { return (bytes + share_of(bytes) - 1) / share_of(bytes); }

// Without pieces or remainders.
inline Launch launch_on(uintptr_t frame, u32 bytes) {
  return {frame, 0, 0, bytes, share_of(bytes), 0, 0, {}};
}

// Writes kPieceBytes of the table for each copy, none of which is empty.
inline Launch launch_for(Direction direction, std::span<const Copy> copies, uintptr_t frame,
                         std::byte* table) {
  Launch launch = launch_on(frame, bytes_of(copies));
  launch.table = reinterpret_cast<uintptr_t>(table);
  launch.pieces = copies.size();
  launch.unpack = direction == Direction::kToDevice;
  u32 start = 0, block = 0;
  for (u32 i = 0; i < launch.pieces; ++i) {
    const auto put = [&](u32 array, auto value) {
      std::memcpy(table + size_t{array} * launch.pieces + i * sizeof value, &value, sizeof value);
    };
    const Copy& copy = copies[i];
    put(kAddressesAt, u64{copy.device});
    put(kPitchesAt, u64{copy.pitch});
    put(kStartsAt, start);
    put(kRowBytesAt, static_cast<u32>(copy.bytes));
    start += copy.bytes * copy.rows;
    while (block * launch.share < start) launch.first[block++] = i;
  }
  launch.first[block] = launch.pieces - 1;
  return launch;
}

// The frame's CRC32C.
inline u32 join_remainders(const u32* remainders, u32 bytes) {
  const u32 share = share_of(bytes), factor = factor_of(share);
  u32 crc = ~0u;
  for (; bytes != 0; bytes -= least(bytes, share)) {
    crc = multiply(crc, bytes < share ? factor_of(bytes) : factor) ^
          multiply(*remainders++, kLaneFactor);
  }
  return ~crc;
}

}  // namespace kvxferd::cuda_kernel
