#include "kernels/copy.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/crc32c.h"

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace kvxferd {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kShortRunBytes = 2048;
constexpr size_t kRowsAhead = 12;

void copy_lines_portable(std::byte* to, const std::byte* from, size_t lines) {
  std::memcpy(to, from, lines * kLine);
}

#if defined(__x86_64__)

void copy_lines_sse2(std::byte* to, const std::byte* from, size_t lines) {
  auto* out = reinterpret_cast<__m128i*>(to);
  const auto* in = reinterpret_cast<const __m128i*>(from);
  for (size_t i = 0; i < 4 * lines; ++i) _mm_stream_si128(out + i, _mm_loadu_si128(in + i));
}

[[gnu::target("avx2")]] void copy_lines_avx2(std::byte* to, const std::byte* from, size_t lines) {
  auto* out = reinterpret_cast<__m256i*>(to);
  const auto* in = reinterpret_cast<const __m256i*>(from);
  for (size_t i = 0; i < 2 * lines; i += 2) {
    _mm256_stream_si256(out + i, _mm256_loadu_si256(in + i));
    _mm256_stream_si256(out + i + 1, _mm256_loadu_si256(in + i + 1));
  }
}

#elif defined(__aarch64__)

// GCC has no intrinsic for the non-temporal store.
void copy_lines_neon(std::byte* to, const std::byte* from, size_t lines) {
  const auto* in = reinterpret_cast<const uint8_t*>(from);
  for (; lines > 0; --lines, to += kLine, in += kLine) {
    asm volatile("stnp %q1, %q2, [%0]\n\tstnp %q3, %q4, [%0, #32]"
                 :
                 : "r"(to), "w"(vld1q_u8(in)), "w"(vld1q_u8(in + 16)), "w"(vld1q_u8(in + 32)),
                   "w"(vld1q_u8(in + 48))
                 : "memory");
  }
}

#endif

std::vector<StoreKernel> supported_kernels() {
  std::vector<StoreKernel> kernels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", copy_lines_avx2});
  kernels.push_back({"sse2", copy_lines_sse2});
#elif defined(__aarch64__)
  kernels.push_back({"neon", copy_lines_neon});
#endif
  kernels.push_back({"portable", copy_lines_portable});
  return kernels;
}

}  // namespace

std::span<const StoreKernel> store_kernels() {
  static const std::vector<StoreKernel> kernels = supported_kernels();
  return kernels;
}

Source::Source(const std::byte* base, std::span<const Run> runs)
    : base_(base), end_(runs.data() + runs.size()), at_{runs.data()}, ahead_(at_) {
  for (size_t i = 0; i < kRowsAhead && ahead_.run != end_; ++i) ahead_.advance();
}

std::span<const std::byte> Source::take(uint64_t bytes_max) {
  const std::span bytes(peek(), std::min<uint64_t>(at_.run->bytes - taken_, bytes_max));
  taken_ += bytes.size();
  if (taken_ < at_.run->bytes) return bytes;
  taken_ = 0;
  at_.advance();
  if (ahead_.run == end_) return bytes;
  // The processor's own prefetcher finds its way through a long run, but not from one short run to
  // the next. A long run's first line is enough to have its address translated in time.
  const uint32_t length = ahead_.run->bytes < kShortRunBytes ? ahead_.run->bytes : kLine;
  const std::byte* const start = base_ + ahead_.run->row(ahead_.row);
  for (uint32_t at = 0; at < length; at += kLine) __builtin_prefetch(start + at);
  ahead_.advance();
  return bytes;
}

void gather(std::byte* buffer, const std::byte* base, std::span<const Run> runs) {
  for (Source source(base, runs); !source.empty();) {
    const auto bytes = source.take();
    std::memcpy(buffer, bytes.data(), bytes.size());
    buffer += bytes.size();
  }
}

uint32_t gather_crc32c(std::byte* buffer, const std::byte* base, std::span<const Run> runs,
                       uint32_t crc) {
  const CrcKernel& kernel = crc_kernels().front();
  uint64_t total = 0, rows = 0;
  for (const Run& run : runs) {
    total += run.all_bytes();
    rows += run.repeats + 1;
  }
  if (total < rows * kShortRunBytes) {  // ending a checksum costs as much as such a run
    gather(buffer, base, runs);
    return crc32c(buffer, total, crc);
  }
  for (Source source(base, runs); !source.empty();) {
    const auto bytes = source.take();
    const std::byte* const next = source.empty() ? bytes.data() : source.peek();
    crc = kernel.copy(crc, buffer, bytes.data(), bytes.size(), next);
    buffer += bytes.size();
  }
  return crc;
}

void gather(std::span<std::byte> buffer, Source& from) {
  while (!buffer.empty()) {
    const auto bytes = from.take(buffer.size());
    std::memcpy(buffer.data(), bytes.data(), bytes.size());
    buffer = buffer.subspan(bytes.size());
  }
}

uint32_t gather_crc32c(std::span<std::byte> buffer, Source& from, uint32_t crc) {
  const CrcKernel& kernel = crc_kernels().front();
  while (!buffer.empty()) {
    const auto bytes = from.take(buffer.size());
    if (bytes.size() < kShortRunBytes) {  // and so are the next, most likely
      std::memcpy(buffer.data(), bytes.data(), bytes.size());
      gather(buffer.subspan(bytes.size()), from);
      return crc32c(buffer.data(), buffer.size(), crc);
    }
    const std::byte* const next = from.empty() ? bytes.data() : from.peek();
    crc = kernel.copy(crc, buffer.data(), bytes.data(), bytes.size(), next);
    buffer = buffer.subspan(bytes.size());
  }
  return crc;
}

void store(std::byte* to, const std::byte* from, size_t bytes, const StoreKernel& kernel) {
  const size_t head = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kLine);
  const size_t lines = (bytes - head) / kLine;
  const size_t tail_at = head + lines * kLine;
  if (head > 0) std::memcpy(to, from, head);
  kernel.copy_lines(to + head, from + head, lines);
  if (tail_at < bytes) std::memcpy(to + tail_at, from + tail_at, bytes - tail_at);
}

void finish_stores() {
#if defined(__x86_64__)
  _mm_sfence();  // ordinary fences do not order non-temporal stores here, as they do on Arm
#endif
}

void scatter(std::byte* to, std::span<const Run> runs, Source& from, const StoreKernel& kernel) {
  Source source = from;  // a local one stays in registers across the stores
  for (const Run& run : runs) {
    for (uint32_t row = 0; row <= run.repeats; ++row) {
      for (uint32_t done = 0; done < run.bytes;) {
        const auto bytes = source.take(run.bytes - done);
        store(to + run.row(row) + done, bytes.data(), bytes.size(), kernel);
        done += bytes.size();
      }
    }
  }
  from = source;
  finish_stores();
}

}  // namespace kvxferd
