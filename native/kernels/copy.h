// Gather and scatter between scattered runs of a pool and a contiguous buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvxferd {

// Contiguous bytes, as an offset from the start of a pool.
struct Run {
  uint64_t offset;
  uint64_t bytes;
};

struct StoreKernel {
  const char* name;
  // Copies whole cache lines to an aligned destination, past the cache where the processor can.
  void (*copy_lines)(std::byte* to, const std::byte* from, size_t lines);
};

// The kernels that this processor supports, fastest first.
std::span<const StoreKernel> store_kernels();

// Pool to buffer. The buffer stays in the cache, for the checksum and the socket.
void gather(std::byte* buffer, const std::byte* pool, std::span<const Run> runs);
// The same, continuing the checksum `crc` over the bytes.
uint32_t gather_crc32c(std::byte* buffer, const std::byte* pool, std::span<const Run> runs,
                       uint32_t crc);

// Copies past the cache. Other cores see the bytes only after finish_stores().
void store(std::byte* to, const std::byte* from, size_t bytes,
           const StoreKernel& kernel = store_kernels().front());
void finish_stores();

// Pool to pool; both lists cover equally many bytes. The destination bypasses the cache, since this
// core will not read it. The bytes are visible to other cores on return.
void scatter(std::byte* to, std::span<const Run> to_runs, const std::byte* from,
             std::span<const Run> from_runs, const StoreKernel& kernel = store_kernels().front());

}  // namespace kvxferd
