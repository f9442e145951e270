// Shared memory in which an engine shows its daemon the data-parallel counts of its latest step.
//
// The writer never waits. The version is odd while it writes, and a reader keeps what it read only
// if the version was even and stayed the same. So it never sees half a step.
#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <vector>

namespace kvxferd {

inline constexpr size_t kDpRanksMax = 4096;

struct StepCounts {
  // The new tokens of that DP rank which may have to be moved.
  uint32_t prefill_tokens(uint32_t dp) const {
    return dp < dp_tokens.size() && !decodes(dp) ? std::max(dp_tokens[dp], 0) : 0;
  }
  bool decodes(uint32_t dp) const { return dp < dp_is_decode.size() && dp_is_decode[dp]; }

  uint64_t own_tokens = 0;  // by the step's chunks
  // From its metadata. Each is empty, or has an entry for each DP rank.
  std::vector<int32_t> dp_tokens = {};
  std::vector<int32_t> dp_is_decode = {};
  int64_t at_ns = 0;
};

class DpMetadata {
 public:
  // One thread at a time.
  void write(const StepCounts& counts) {
    version_.fetch_add(1);
    own_tokens_.store(counts.own_tokens, kRelease);
    at_ns_.store(counts.at_ns, kRelease);
    dp_tokens_.write(counts.dp_tokens);
    dp_is_decode_.write(counts.dp_is_decode);
    version_.fetch_add(1);
  }

  // Returns nothing if `version` is still the latest, or if the next is being written.
  std::optional<StepCounts> read(uint64_t& version) const {
    const uint64_t before = version_.load();
    if (before == version || before % 2 == 1) return std::nullopt;
    StepCounts counts{own_tokens_.load(), dp_tokens_.read(), dp_is_decode_.read(), at_ns_.load()};
    if (version_.load() != before) return std::nullopt;
    version = before;
    return counts;
  }

 private:
  static constexpr auto kRelease = std::memory_order_release;

  struct List {
    void write(const std::vector<int32_t>& from) {
      const size_t count = std::min(from.size(), kDpRanksMax);
      size.store(count, kRelease);
      for (size_t i = 0; i < count; ++i) values[i].store(from[i], kRelease);
    }
    std::vector<int32_t> read() const {
      return {values, values + std::min<size_t>(size.load(), kDpRanksMax)};
    }

    std::atomic<uint32_t> size;
    std::atomic<int32_t> values[kDpRanksMax];
  };

  std::atomic<uint64_t> version_;
  std::atomic<uint64_t> own_tokens_;
  std::atomic<int64_t> at_ns_;
  List dp_tokens_;
  List dp_is_decode_;
};

}  // namespace kvxferd
