// Gather and scatter between scattered runs of memory and a contiguous buffer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvxferd {

// Contiguous bytes at an offset from a base address, and as many again `repeats` times, each
// `stride` after the one before. So one stands for a head's tokens in a whole block.
struct Run {
  static constexpr uint32_t kRepeatsMax = (1 << 12) - 1, kStrideMax = (1 << 20) - 1;

  uint64_t all_bytes() const { return uint64_t{bytes} * (repeats + 1); }
  uint64_t reach() const { return uint64_t{stride} * repeats + bytes; }
  uint64_t row(uint32_t index) const { return offset + uint64_t{stride} * index; }

  uint64_t offset;
  uint32_t bytes;
  uint32_t repeats : 12 = 0;
  uint32_t stride : 20 = 0;
};

// Reads the bytes of some runs in order. It refers to the runs, which must stay.
class Source {
 public:
  Source() = default;
  Source(const std::byte* base, std::span<const Run> runs);

  bool empty() const { return at_.run == end_; }
  const std::byte* peek() const { return base_ + at_.run->row(at_.row) + taken_; }
  // The next contiguous bytes.
  std::span<const std::byte> take(uint64_t bytes_max = UINT64_MAX);
  void skip(uint64_t bytes) {
    while (bytes > 0) bytes -= take(bytes).size();
  }

 private:
  struct Place {
    void advance() {
      if (row++ == run->repeats) *this = {run + 1, 0};
    }

    const Run* run = nullptr;
    uint32_t row = 0;
  };

  const std::byte* base_ = nullptr;
  const Run* end_ = nullptr;
  Place at_, ahead_;
  uint32_t taken_ = 0;  // of the row
};

struct StoreKernel {
  const char* name;
  // Copies whole cache lines to an aligned destination, past the cache where the processor can.
  void (*copy_lines)(std::byte* to, const std::byte* from, size_t lines);
};

// The kernels that this processor supports, fastest first.
std::span<const StoreKernel> store_kernels();

// Runs to buffer. The buffer stays in the cache, for the checksum and the socket.
void gather(std::byte* buffer, const std::byte* base, std::span<const Run> runs);
// The same, continuing the checksum `crc` over the bytes.
uint32_t gather_crc32c(std::byte* buffer, const std::byte* base, std::span<const Run> runs,
                       uint32_t crc);

// Both again, for as many of a source's next bytes as fill the buffer.
void gather(std::span<std::byte> buffer, Source& from);
uint32_t gather_crc32c(std::span<std::byte> buffer, Source& from, uint32_t crc);

// Copies past the cache. Other cores see the bytes only after finish_stores().
void store(std::byte* to, const std::byte* from, size_t bytes,
           const StoreKernel& kernel = store_kernels().front());
void finish_stores();

// Fills the runs with the source's next bytes. They bypass the cache, since this core will not read
// them, and are visible to other cores on return.
void scatter(std::byte* to, std::span<const Run> runs, Source& from,
             const StoreKernel& kernel = store_kernels().front());

}  // namespace kvxferd
