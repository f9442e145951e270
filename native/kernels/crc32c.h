// CRC32C (Castagnoli), with the fastest code that this processor runs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvxferd {

struct CrcKernel {
  const char* name;
  // Continues the checksum `crc` of earlier bytes; the checksum of no bytes is 0.
  uint32_t (*extend)(uint32_t crc, const std::byte* data, size_t bytes);
  // The same while copying the bytes. The checksum is that of the copy, even if the source changes.
  // `next` is where the following copy will read; it is only prefetched.
  uint32_t (*copy)(uint32_t crc, std::byte* to, const std::byte* from, size_t bytes,
                   const std::byte* next);
};

// The kernels that this processor supports, fastest first.
std::span<const CrcKernel> crc_kernels();

inline uint32_t crc32c(const void* data, size_t bytes, uint32_t crc = 0) {
  return crc_kernels().front().extend(crc, static_cast<const std::byte*>(data), bytes);
}

}  // namespace kvxferd
