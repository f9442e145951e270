#include "kernels/crc32c.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <arm_neon.h>
#include <sys/auxv.h>
#endif

namespace kvxferd {
namespace {

// Polynomials are bit-reflected, as in the CRC itself: bit 31 is x^0.
constexpr uint32_t kPolynomial = 0x82F63B78;

constexpr uint32_t times_x(uint32_t value) { return value >> 1 ^ (value & 1 ? kPolynomial : 0); }

uint64_t load64(const std::byte* at) {
  uint64_t word;
  std::memcpy(&word, at, sizeof word);
  return word;
}

// kTables[k][b] is the remainder of byte b followed by k zero bytes.
constexpr auto kTables = [] {
  std::array<std::array<uint32_t, 256>, 8> tables{};
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t value = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) value = times_x(value);
      table[byte] = value;
    }
  }
  return tables;
}();

uint32_t extend_portable(uint32_t crc, const std::byte* data, size_t bytes) {
  uint32_t state = ~crc;
  for (; bytes >= 8; data += 8, bytes -= 8) {
    const uint64_t word = load64(data) ^ state;
    state = 0;
    for (int i = 0; i < 8; ++i) state ^= kTables[7 - i][word >> (8 * i) & 0xFF];
  }
  for (; bytes > 0; ++data, --bytes) {
    state = state >> 8 ^ kTables[0][(state ^ std::to_integer<uint32_t>(*data)) & 0xFF];
  }
  return ~state;
}

template <auto kExtend>
uint32_t copy_then(uint32_t crc, std::byte* to, const std::byte* from, size_t bytes,
                   const std::byte*) {
  std::memcpy(to, from, bytes);
  return kExtend(crc, to, bytes);
}

// Each processor's CRC step over a word and over a byte, and its carry-less multiply.
#if defined(__x86_64__)

#define KVXFERD_CRC gnu::target("sse4.2,pclmul")

[[KVXFERD_CRC]] uint64_t crc_word(uint64_t state, uint64_t word) {
  return _mm_crc32_u64(state, word);
}
[[KVXFERD_CRC]] uint32_t crc_byte(uint32_t state, uint8_t byte) {
  return _mm_crc32_u8(state, byte);
}
[[KVXFERD_CRC]] uint64_t multiply(uint64_t a, uint64_t b) {
  return _mm_cvtsi128_si64(_mm_clmulepi64_si128(_mm_cvtsi64_si128(a), _mm_cvtsi64_si128(b), 0));
}

#elif defined(__aarch64__)

#define KVXFERD_CRC gnu::target("+crc+crypto")

[[KVXFERD_CRC]] uint64_t crc_word(uint64_t state, uint64_t word) { return __crc32cd(state, word); }
[[KVXFERD_CRC]] uint32_t crc_byte(uint32_t state, uint8_t byte) { return __crc32cb(state, byte); }
[[KVXFERD_CRC]] uint64_t multiply(uint64_t a, uint64_t b) {
  return vgetq_lane_u64(vreinterpretq_u64_p128(vmull_p64(a, b)), 0);
}

#endif

#if defined(KVXFERD_CRC)

// The factor that moves a value `bits` further from the end of the message. A carry-less multiply
// of reflected operands and the reduction after it supply the other 33 powers of x.
constexpr uint32_t shift_factor(size_t bits) {
  uint32_t value = 0x80000000;
  for (size_t i = 0; i < bits - 33; ++i) value = times_x(value);
  return value;
}

// The state after `kBytes` more zero bytes.
template <size_t kBytes>
[[KVXFERD_CRC]] uint64_t advance(uint64_t state) {
  static constexpr uint32_t kFactor = shift_factor(8 * kBytes);
  return crc_word(0, multiply(state, kFactor));
}

// A CRC step takes up to three cycles but one starts in each, so three stripes run at once.
[[KVXFERD_CRC]] uint32_t extend_stripes(uint32_t crc, const std::byte* data, size_t bytes) {
  constexpr size_t kStripe = 336;
  uint64_t state = ~crc;
  for (; bytes >= 3 * kStripe; data += 3 * kStripe, bytes -= 3 * kStripe) {
    uint64_t second = 0, third = 0;
    for (size_t at = 0; at < kStripe; at += 8) {
      state = crc_word(state, load64(data + at));
      second = crc_word(second, load64(data + kStripe + at));
      third = crc_word(third, load64(data + 2 * kStripe + at));
    }
    state = advance<2 * kStripe>(state) ^ advance<kStripe>(second) ^ third;
  }
  for (; bytes >= 8; data += 8, bytes -= 8) state = crc_word(state, load64(data));
  for (; bytes > 0; ++data, --bytes) state = crc_byte(state, std::to_integer<uint8_t>(*data));
  return ~static_cast<uint32_t>(state);
}

#endif

#if defined(__x86_64__)

#define KVXFERD_VPCLMUL gnu::target("avx2,vpclmulqdq,sse4.2,pclmul")

// Moves both 128-bit halves of `value` on by `kBytes`, and adds the data that lies there.
template <size_t kBytes>
[[KVXFERD_VPCLMUL]] __m256i fold(__m256i value, __m256i data) {
  static constexpr int64_t kLow = shift_factor(8 * kBytes + 64), kHigh = shift_factor(8 * kBytes);
  const __m256i factors = _mm256_set_epi64x(kHigh, kLow, kHigh, kLow);
  return _mm256_clmulepi64_epi128(value, factors, 0x00) ^
         _mm256_clmulepi64_epi128(value, factors, 0x11) ^ data;
}

[[KVXFERD_VPCLMUL]] __m256i load256(const std::byte* at) {
  return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(at));
}

[[KVXFERD_VPCLMUL]] __m256i move256(std::byte* to, const std::byte* from) {
  const __m256i value = load256(from);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), value);
  return value;
}

// The state that 128 folded bytes stand for.
[[KVXFERD_VPCLMUL]] inline uint64_t reduce(const __m256i (&folded)[4]) {
  const __m256i rest = fold<64>(fold<32>(folded[0], folded[1]), fold<32>(folded[2], folded[3]));
  uint64_t state = _mm_crc32_u64(0, _mm256_extract_epi64(rest, 0));
  state = _mm_crc32_u64(state, _mm256_extract_epi64(rest, 1));
  state = _mm_crc32_u64(state, _mm256_extract_epi64(rest, 2));
  return _mm_crc32_u64(state, _mm256_extract_epi64(rest, 3));
}

// The multiplier and the crc32 unit work side by side: in each page, the first half is folded with
// carry-less multiplies while four crc32 stripes take the second.
[[KVXFERD_VPCLMUL]] uint32_t extend_vpclmul(uint32_t crc, const std::byte* data, size_t bytes) {
  constexpr size_t kPage = 4096, kHalf = kPage / 2, kStripe = kHalf / 4, kRounds = kHalf / 128;
  uint64_t state = ~crc;
  for (; bytes >= kPage; data += kPage, bytes -= kPage) {
    __m256i folded[4] = {};
    uint64_t stripes[4] = {};
#pragma GCC unroll 16
    for (size_t round = 0; round < kRounds; ++round) {
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        const __m256i next = load256(data + 128 * round + 32 * i);
        folded[i] = round == 0 ? next : fold<128>(folded[i], next);
#pragma GCC unroll 4
        for (size_t s = 0; s < 4; ++s) {
          const std::byte* word = data + kHalf + s * kStripe + 32 * round + 8 * i;
          stripes[s] = _mm_crc32_u64(stripes[s], load64(word));
        }
      }
    }
    state = advance<kPage>(state) ^ advance<kHalf>(reduce(folded)) ^
            advance<3 * kStripe>(stripes[0]) ^ advance<2 * kStripe>(stripes[1]) ^
            advance<kStripe>(stripes[2]) ^ stripes[3];
  }
  return extend_stripes(~static_cast<uint32_t>(state), data, bytes);
}

// A copy from memory mostly waits, and the folding fits into that wait. The prefetches run a
// page ahead, into the next block, where the processor's own prefetcher cannot guess its way.
[[KVXFERD_VPCLMUL]] uint32_t copy_vpclmul(uint32_t crc, std::byte* to, const std::byte* from,
                                          size_t bytes, const std::byte* next) {
  const size_t whole = bytes / 128 * 128;
  const size_t lead = std::min<size_t>(whole, 4096);
  const auto prefetch = [&](size_t at) {
    const std::byte* ahead = at + lead < whole ? from + at + lead : next + (at + lead - whole);
    __builtin_prefetch(ahead);
    __builtin_prefetch(ahead + 64);
  };
  if (whole > 0) {
    prefetch(0);
    __m256i folded[4];
#pragma GCC unroll 4
    for (size_t i = 0; i < 4; ++i) folded[i] = move256(to + 32 * i, from + 32 * i);
    folded[0] ^= _mm256_set_epi64x(0, 0, 0, ~crc);
    for (size_t at = 128; at < whole; at += 128) {
      prefetch(at);
#pragma GCC unroll 4
      for (size_t i = 0; i < 4; ++i) {
        folded[i] = fold<128>(folded[i], move256(to + at + 32 * i, from + at + 32 * i));
      }
    }
    crc = ~static_cast<uint32_t>(reduce(folded));
  }
  return whole == bytes
             ? crc
             : copy_then<extend_stripes>(crc, to + whole, from + whole, bytes - whole, next);
}

#endif

std::vector<CrcKernel> supported_kernels() {
  std::vector<CrcKernel> kernels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("pclmul")) {
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("vpclmulqdq")) {
      kernels.push_back({"vpclmulqdq", extend_vpclmul, copy_vpclmul});
    }
    kernels.push_back({"sse4.2", extend_stripes, copy_then<extend_stripes>});
  }
#elif defined(__aarch64__)
  if (constexpr auto kNeeded = HWCAP_CRC32 | HWCAP_PMULL;
      (getauxval(AT_HWCAP) & kNeeded) == kNeeded) {
    kernels.push_back({"crc32+pmull", extend_stripes, copy_then<extend_stripes>});
  }
#endif
  kernels.push_back({"portable", extend_portable, copy_then<extend_portable>});
  return kernels;
}

}  // namespace

std::span<const CrcKernel> crc_kernels() {
  static const std::vector<CrcKernel> kernels = supported_kernels();
  return kernels;
}

}  // namespace kvxferd
