#include "kernels/exponents.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <vector>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace kvxferd {
namespace {

constexpr size_t kValues = SplitGroup::kValues, kValueBytes = SplitGroup::kValueBytes;
constexpr uint8_t kEscape = SplitGroup::kEscape;

// An exponent for each value, and room for one more.
using Exponents = std::array<uint8_t, SplitGroup::kCountMax * kValues + 1>;

// For kernels with no instruction that packs or spreads bytes by a mask. `move` gets the place of
// each escape among all exponents, and in the list. To save a branch that no processor could
// predict, it also gets a few places just after the group's.
[[gnu::always_inline]] inline size_t each_escape(std::span<const SplitGroup> groups, auto move) {
  constexpr size_t kAtOnce = 6;
  size_t listed = 0, first = 0;
  for (const SplitGroup& group : groups) {
    uint64_t left = group.escapes();
    const size_t end = listed + std::popcount(left);
    do {
#pragma GCC unroll 6
      for (size_t i = 0; i < kAtOnce; ++i, left &= left - 1)
        move(first + std::countr_zero(left), listed++);
    } while (left != 0);
    listed = end;
    first += kValues;
  }
  return listed;
}

[[gnu::always_inline]] inline size_t list_escapes(std::span<const SplitGroup> groups,
                                                  const Exponents& all, uint8_t* escaped) {
  return each_escape(groups, [&](size_t at, size_t listed) { escaped[listed] = all[at]; });
}

// Leaves the other exponents undefined.
[[gnu::always_inline]] inline void spread_escapes(std::span<const SplitGroup> groups,
                                                  const uint8_t* escaped, Exponents& all) {
  each_escape(groups, [&](size_t at, size_t listed) { all[at] = escaped[listed]; });
}

[[gnu::always_inline]] inline size_t count_portable(std::span<const SplitGroup> groups) {
  size_t count = 0;
  for (const SplitGroup& group : groups) count += std::popcount(group.escapes());
  return count;
}

size_t split_portable(const std::byte* values, uint8_t base, std::span<SplitGroup> groups,
                      uint8_t* escaped) {
  size_t listed = 0;
  for (SplitGroup& group : groups) {
    group = {};
    for (size_t i = 0; i < kValues; ++i, values += 2) {
      const uint64_t code = std::min<uint8_t>(exponent_of(values) - base, kEscape);
      for (int bit = 0; bit < 3; ++bit) group.code_bits[bit] |= (code >> bit & 1) << i;
      if (code == kEscape) escaped[listed++] = exponent_of(values);
      group.sign_and_mantissa[i] =
          std::to_integer<uint8_t>((values[1] & std::byte{0x80}) | (values[0] & std::byte{0x7F}));
    }
  }
  return listed;
}

void join_portable(std::span<const SplitGroup> groups, uint8_t base, const uint8_t* escaped,
                   std::byte* values) {
  for (const SplitGroup& group : groups) {
    for (size_t i = 0; i < kValues; ++i, values += 2) {
      uint8_t code = 0;
      for (int bit = 0; bit < 3; ++bit) code |= (group.code_bits[bit] >> i & 1) << bit;
      const uint8_t exponent = code == kEscape ? *escaped++ : base + code;
      const uint8_t rest = group.sign_and_mantissa[i];
      const uint16_t value = (rest & 0x80) << 8 | exponent << 7 | (rest & 0x7F);
      std::memcpy(values, &value, sizeof value);
    }
  }
}

#if defined(__x86_64__)

[[gnu::target("popcnt")]] size_t count_popcnt(std::span<const SplitGroup> groups) {
  return count_portable(groups);
}

#define KVXFERD_AVX2 gnu::target("avx2,bmi,popcnt")

[[KVXFERD_AVX2]] size_t split_avx2(const std::byte* values, uint8_t base,
                                   std::span<SplitGroup> groups, uint8_t* escaped) {
  const __m256i low_byte = _mm256_set1_epi16(0xFF), sign = _mm256_set1_epi8(-0x80);
  const __m256i bases = _mm256_set1_epi8(base), escape = _mm256_set1_epi8(kEscape);
  Exponents all;
  uint8_t* exponent = all.data();
  for (SplitGroup& group : groups) {
    uint64_t bits[3] = {};
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const auto* const from = reinterpret_cast<const __m128i*>(values + 64 * half);
      const __m256i a = _mm256_loadu2_m128i(from + 2, from);  // packing works within each lane
      const __m256i b = _mm256_loadu2_m128i(from + 3, from + 1);
      const __m256i low = _mm256_packus_epi16(a & low_byte, b & low_byte);
      const __m256i high = _mm256_packus_epi16(_mm256_srli_epi16(a, 8), _mm256_srli_epi16(b, 8));
      const __m256i exponents = _mm256_sub_epi8(_mm256_add_epi8(high, high),
                                                _mm256_cmpgt_epi8(_mm256_setzero_si256(), low));
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(exponent), exponents);
      exponent += 32;
      const __m256i codes = _mm256_min_epu8(_mm256_sub_epi8(exponents, bases), escape);
#pragma GCC unroll 3
      for (int bit = 0; bit < 3; ++bit) {
        const uint32_t mask = _mm256_movemask_epi8(_mm256_slli_epi16(codes, 7 - bit));
        bits[bit] |= uint64_t{mask} << 32 * half;
      }
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(group.sign_and_mantissa + 32 * half),
                          (high & sign) | (low & ~sign));
    }
    for (int bit = 0; bit < 3; ++bit) group.code_bits[bit] = bits[bit];
    values += kValueBytes;
  }
  *exponent = 0;
  return list_escapes(groups, all, escaped);
}

[[KVXFERD_AVX2]] void join_avx2(std::span<const SplitGroup> groups, uint8_t base,
                                const uint8_t* escaped, std::byte* values) {
  constexpr int64_t kEach = 0x0101010101010101;
  const __m256i byte_of_bit = _mm256_set_epi64x(3 * kEach, 2 * kEach, kEach, 0);
  const __m256i bit_in_byte = _mm256_set1_epi64x(0x8040201008040201);
  const __m256i sign = _mm256_set1_epi8(-0x80), bases = _mm256_set1_epi8(base);
  Exponents all;
  spread_escapes(groups, escaped, all);
  const uint8_t* spread = all.data();
  for (const SplitGroup& group : groups) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      __m256i negated = _mm256_setzero_si256();
#pragma GCC unroll 3
      for (int bit = 2; bit >= 0; --bit) {
        const __m256i word = _mm256_set1_epi32(group.code_bits[bit] >> 32 * half);
        const __m256i set =
            _mm256_cmpeq_epi8(_mm256_shuffle_epi8(word, byte_of_bit) & bit_in_byte, bit_in_byte);
        negated = _mm256_add_epi8(_mm256_add_epi8(negated, negated), set);
      }
      const __m256i exponents =
          _mm256_blendv_epi8(_mm256_sub_epi8(bases, negated),
                             _mm256_loadu_si256(reinterpret_cast<const __m256i*>(spread)),
                             _mm256_cmpeq_epi8(negated, _mm256_set1_epi8(-kEscape)));
      spread += 32;
      const __m256i rest =
          _mm256_loadu_si256(reinterpret_cast<const __m256i*>(group.sign_and_mantissa + 32 * half));
      const __m256i high = (rest & sign) | (_mm256_srli_epi16(exponents, 1) & ~sign);
      const __m256i low = (rest & ~sign) | (_mm256_slli_epi16(exponents, 7) & sign);
      auto* const to = reinterpret_cast<__m128i*>(values + 64 * half);
      _mm256_storeu2_m128i(to + 2, to, _mm256_unpacklo_epi8(low, high));
      _mm256_storeu2_m128i(to + 3, to + 1, _mm256_unpackhi_epi8(low, high));
    }
    values += kValueBytes;
  }
}

#define KVXFERD_AVX512 gnu::target("avx512bw,avx512vbmi,avx512vbmi2,popcnt")

// For a permutation of two vectors.
[[KVXFERD_AVX512]] __m512i places(auto place_of) {
  uint8_t all[kValues];
  for (size_t i = 0; i < kValues; ++i) all[i] = place_of(i);
  return _mm512_loadu_si512(all);
}

[[KVXFERD_AVX512]] size_t split_avx512(const std::byte* values, uint8_t base,
                                       std::span<SplitGroup> groups, uint8_t* escaped) {
  const __m512i lows = places([](size_t i) { return 2 * i; });
  const __m512i highs = places([](size_t i) { return 2 * i + 1; });
  const __m512i one = _mm512_set1_epi8(1), sign = _mm512_set1_epi8(-0x80);
  const __m512i bases = _mm512_set1_epi8(base), escape = _mm512_set1_epi8(kEscape);
  uint8_t* end = escaped;
  for (SplitGroup& group : groups) {
    const __m512i a = _mm512_loadu_si512(values), b = _mm512_loadu_si512(values + 64);
    const __m512i low = _mm512_permutex2var_epi8(a, lows, b);
    const __m512i high = _mm512_permutex2var_epi8(a, highs, b);
    const __m512i even = _mm512_add_epi8(high, high);
    const __m512i exponents = _mm512_mask_add_epi8(even, _mm512_movepi8_mask(low), even, one);
    const __m512i codes = _mm512_min_epu8(_mm512_sub_epi8(exponents, bases), escape);
#pragma GCC unroll 3
    for (int bit = 0; bit < 3; ++bit)
      group.code_bits[bit] = _mm512_test_epi8_mask(codes, _mm512_set1_epi8(1 << bit));
    _mm512_storeu_si512(group.sign_and_mantissa, (high & sign) | (low & ~sign));
    const uint64_t escapes = _mm512_cmpeq_epi8_mask(codes, escape);
    _mm512_storeu_si512(end, _mm512_maskz_compress_epi8(escapes, exponents));
    end += std::popcount(escapes);
    values += kValueBytes;
  }
  return end - escaped;
}

[[KVXFERD_AVX512]] void join_avx512(std::span<const SplitGroup> groups, uint8_t base,
                                    const uint8_t* escaped, std::byte* values) {
  const __m512i first = places([](size_t i) { return i / 2 + i % 2 * 64; });
  const __m512i second = places([](size_t i) { return 32 + i / 2 + i % 2 * 64; });
  const __m512i sign = _mm512_set1_epi8(-0x80), bases = _mm512_set1_epi8(base);
  for (const SplitGroup& group : groups) {
    __m512i exponents = bases;
#pragma GCC unroll 3
    for (int bit = 0; bit < 3; ++bit) {
      exponents = _mm512_mask_add_epi8(exponents, group.code_bits[bit], exponents,
                                       _mm512_set1_epi8(1 << bit));
    }
    const uint64_t escapes = group.escapes();
    exponents = _mm512_mask_expand_epi8(exponents, escapes, _mm512_loadu_si512(escaped));
    escaped += std::popcount(escapes);
    const __m512i rest = _mm512_loadu_si512(group.sign_and_mantissa);
    const __m512i high = (rest & sign) | (_mm512_srli_epi16(exponents, 1) & ~sign);
    const __m512i low = (rest & ~sign) | (_mm512_slli_epi16(exponents, 7) & sign);
    _mm512_storeu_si512(values, _mm512_permutex2var_epi8(low, first, high));
    _mm512_storeu_si512(values + 64, _mm512_permutex2var_epi8(low, second, high));
    values += kValueBytes;
  }
}

#elif defined(__aarch64__)

uint8x16_t bit_in_byte() { return vreinterpretq_u8_u64(vdupq_n_u64(0x8040201008040201)); }

size_t split_neon(const std::byte* values, uint8_t base, std::span<SplitGroup> groups,
                  uint8_t* escaped) {
  const uint8x16_t sign = vdupq_n_u8(0x80), bases = vdupq_n_u8(base), escape = vdupq_n_u8(kEscape);
  Exponents all;
  uint8_t* exponent = all.data();
  for (SplitGroup& group : groups) {
    uint8x16_t codes[4];
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) {
      const uint8x16x2_t bytes = vld2q_u8(reinterpret_cast<const uint8_t*>(values) + 32 * part);
      const uint8x16_t low = bytes.val[0], high = bytes.val[1];
      const uint8x16_t exponents = vsliq_n_u8(vshrq_n_u8(low, 7), high, 1);
      vst1q_u8(exponent, exponents);
      exponent += 16;
      codes[part] = vminq_u8(vsubq_u8(exponents, bases), escape);
      vst1q_u8(group.sign_and_mantissa + 16 * part, vbslq_u8(sign, high, low));
    }
#pragma GCC unroll 3
    for (int bit = 0; bit < 3; ++bit) {
      const auto bits = [&](int part) {
        return vtstq_u8(codes[part], vdupq_n_u8(1 << bit)) & bit_in_byte();
      };
      const uint8x16_t fours = vpaddq_u8(vpaddq_u8(bits(0), bits(1)), vpaddq_u8(bits(2), bits(3)));
      group.code_bits[bit] = vgetq_lane_u64(vreinterpretq_u64_u8(vpaddq_u8(fours, fours)), 0);
    }
    values += kValueBytes;
  }
  *exponent = 0;
  return list_escapes(groups, all, escaped);
}

void join_neon(std::span<const SplitGroup> groups, uint8_t base, const uint8_t* escaped,
               std::byte* values) {
  const uint8x16_t sign = vdupq_n_u8(0x80), bases = vdupq_n_u8(base);
  Exponents all;
  spread_escapes(groups, escaped, all);
  const uint8_t* spread = all.data();
  for (const SplitGroup& group : groups) {
#pragma GCC unroll 4
    for (int part = 0; part < 4; ++part) {
      const uint8x16_t byte_of_bit = vcombine_u8(vdup_n_u8(2 * part), vdup_n_u8(2 * part + 1));
      uint8x16_t negated = vdupq_n_u8(0);
#pragma GCC unroll 3
      for (int bit = 2; bit >= 0; --bit) {
        const uint8x16_t word = vreinterpretq_u8_u64(vdupq_n_u64(group.code_bits[bit]));
        const uint8x16_t set = vtstq_u8(vqtbl1q_u8(word, byte_of_bit), bit_in_byte());
        negated = vaddq_u8(vaddq_u8(negated, negated), set);
      }
      const uint8x16_t exponents = vbslq_u8(vceqq_u8(negated, vdupq_n_u8(256 - kEscape)),
                                            vld1q_u8(spread), vsubq_u8(bases, negated));
      spread += 16;
      const uint8x16_t rest = vld1q_u8(group.sign_and_mantissa + 16 * part);
      const uint8x16x2_t bytes{
          {vsliq_n_u8(rest, exponents, 7), vbslq_u8(sign, rest, vshrq_n_u8(exponents, 1))}};
      vst2q_u8(reinterpret_cast<uint8_t*>(values) + 32 * part, bytes);
    }
    values += kValueBytes;
  }
}

#endif

std::vector<ExponentKernel> supported_kernels() {
  std::vector<ExponentKernel> kernels;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vbmi") &&
      __builtin_cpu_supports("avx512vbmi2")) {
    kernels.push_back({"avx512", split_avx512, join_avx512, count_popcnt});
  }
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi"))
    kernels.push_back({"avx2", split_avx2, join_avx2, count_popcnt});
#elif defined(__aarch64__)
  kernels.push_back({"neon", split_neon, join_neon, count_portable});
#endif
  kernels.push_back({"portable", split_portable, join_portable, count_portable});
  return kernels;
}

}  // namespace

std::span<const ExponentKernel> exponent_kernels() {
  static const std::vector<ExponentKernel> kernels = supported_kernels();
  return kernels;
}

}  // namespace kvxferd
