// Takes bfloat16 values apart, and puts them together again, 64 at a time.
//
// A value's sign and mantissa stay as one byte. Its exponent becomes a code of three bits: how far
// it lies above a base. The highest code is the escape, and that exponent goes into a list.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace kvxferd {

// It may lie at any address.
struct [[gnu::packed]] SplitGroup {
  static constexpr size_t kValues = 64, kValueBytes = 2 * kValues;
  static constexpr size_t kCountMax = 128;  // in one call of a kernel
  static constexpr uint8_t kEscape = 7;

  uint64_t escapes() const { return code_bits[0] & code_bits[1] & code_bits[2]; }

  uint64_t code_bits[3];  // bit i of word b is bit b of value i's code
  uint8_t sign_and_mantissa[kValues];
};

// Both may touch SplitGroup::kValues bytes beyond the end of the list.
struct ExponentKernel {
  const char* name;
  // Returns the length of the list.
  size_t (*split)(const std::byte* values, uint8_t base, std::span<SplitGroup> groups,
                  uint8_t* escaped);
  void (*join)(std::span<const SplitGroup> groups, uint8_t base, const uint8_t* escaped,
               std::byte* values);
  size_t (*count_escapes)(std::span<const SplitGroup> groups);
};

// The kernels that this processor supports, fastest first.
std::span<const ExponentKernel> exponent_kernels();

inline uint8_t exponent_of(const std::byte* value) {
  return std::to_integer<uint8_t>(value[1] << 1 | value[0] >> 7);
}

}  // namespace kvxferd
