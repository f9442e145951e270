#include "kernels/copy.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "kernels/crc32c.h"

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace kvxferd {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kShortRunBytes = 2048;
constexpr size_t kRunsAhead = 12;

// The processor's own prefetcher finds its way through a long run, but not from one short run to
// the next.
void prefetch(const std::byte* pool, std::span<const Run> runs) {
  if (runs.size() <= kRunsAhead || runs[kRunsAhead].bytes >= kShortRunBytes) return;
  const Run& run = runs[kRunsAhead];
  for (uint64_t at = 0; at < run.bytes; at += kLine) __builtin_prefetch(pool + run.offset + at);
}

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

#endif

std::vector<StoreKernel> supported_kernels() {
  std::vector<StoreKernel> kernels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) kernels.push_back({"avx2", copy_lines_avx2});
  kernels.push_back({"sse2", copy_lines_sse2});
#endif
  kernels.push_back({"portable", copy_lines_portable});
  return kernels;
}

}  // namespace

std::span<const StoreKernel> store_kernels() {
  static const std::vector<StoreKernel> kernels = supported_kernels();
  return kernels;
}

void gather(std::byte* buffer, const std::byte* pool, std::span<const Run> runs) {
  for (size_t i = 0; i < runs.size(); ++i) {
    prefetch(pool, runs.subspan(i));
    std::memcpy(buffer, pool + runs[i].offset, runs[i].bytes);
    buffer += runs[i].bytes;
  }
}

uint32_t gather_crc32c(std::byte* buffer, const std::byte* pool, std::span<const Run> runs,
                       uint32_t crc) {
  const CrcKernel& kernel = crc_kernels().front();
  uint64_t bytes = 0;
  for (const Run& run : runs) bytes += run.bytes;
  if (bytes < runs.size() * kShortRunBytes) {  // ending a checksum costs as much as such a run
    gather(buffer, pool, runs);
    return crc32c(buffer, bytes, crc);
  }
  for (const Run& run : runs) {
    const Run& next = &run == &runs.back() ? run : (&run)[1];
    crc = kernel.copy(crc, buffer, pool + run.offset, run.bytes, pool + next.offset);
    buffer += run.bytes;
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
  _mm_sfence();  // ordinary fences do not order non-temporal stores
#endif
}

void scatter(std::byte* to, std::span<const Run> to_runs, const std::byte* from,
             std::span<const Run> from_runs, const StoreKernel& kernel) {
  auto next_source = from_runs.begin();
  Run source{};
  for (Run target : to_runs) {
    while (target.bytes > 0) {
      if (source.bytes == 0) {
        prefetch(from, {next_source, from_runs.end()});
        source = *next_source++;
      }
      const uint64_t bytes = std::min(target.bytes, source.bytes);
      store(to + target.offset, from + source.offset, bytes, kernel);
      target = {target.offset + bytes, target.bytes - bytes};
      source = {source.offset + bytes, source.bytes - bytes};
    }
  }
  finish_stores();
}

}  // namespace kvxferd
