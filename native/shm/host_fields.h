// The part of a step's attention metadata that lies in host memory, and so can be read at any time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

namespace kvxferd {

inline constexpr size_t kHostLengthsMax = size_t{1} << 20;
inline constexpr size_t kDpRanksMax = 4096;

// One length per sequence, or prefix sums with a leading 0: engines differ. Shared, so that a
// tensor over them can outlive the metadata. They are never resized, which would move them.
using HostLengths = std::shared_ptr<std::vector<int32_t>>;

// Each list is empty or has one entry per data-parallel rank.
struct DpCounts {
  std::vector<int32_t> raw_tokens;     // 0 for an idle rank
  std::vector<int32_t> global_tokens;  // may be padded for execution
  std::vector<int32_t> is_decode;

  const std::vector<int32_t>& tokens() const {
    return raw_tokens.empty() ? global_tokens : raw_tokens;
  }
};

struct HostFields {
  HostLengths kv_lengths;
  HostLengths q_lengths;
  DpCounts dp;
  bool is_prefill = false;
  bool is_chunked_prefill = false;

  // Throws std::invalid_argument, naming the fields, if two lists disagree in size.
  void check() const;
};

}  // namespace kvxferd
