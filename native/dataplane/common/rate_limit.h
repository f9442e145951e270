// Gives each frame its turn at a limited rate, first come first served. Thread-safe and lock-free.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace kvxferd {

class RateLimit {
 public:
  explicit RateLimit(uint64_t bytes_per_second) : rate_(bytes_per_second) {}

  void set(uint64_t bytes_per_second) {
    if (rate_.exchange(bytes_per_second) != bytes_per_second) free_at_ns_ = 0;
  }
  bool limited() const { return rate_ != 0; }
  // Keeps a frame near 0.5 ms of the link: a short transfer waits for those that have their turn.
  uint64_t frame_bytes(uint64_t wanted) const {
    const uint64_t rate = rate_;
    return rate == 0 ? wanted : std::min(wanted, std::max<uint64_t>(rate / 2000 & ~4095, 4096));
  }
  // Returns the time at which these bytes may go. The caller has had bytes to give `since` then.
  int64_t reserve(uint64_t bytes, int64_t now, int64_t since = 0) {
    const uint64_t rate = rate_;
    if (rate == 0) return now;
    for (int64_t free_at = free_at_ns_;;) {
      const int64_t due = std::max({free_at, now - kCreditNs, since}) + bytes * kSecondNs / rate;
      if (free_at_ns_.compare_exchange_weak(free_at, due)) return due;
    }
  }
  int64_t time_ns(uint64_t bytes) const {
    const uint64_t rate = rate_;
    return rate == 0 ? 0 : bytes * kSecondNs / rate;
  }
  // Takes back reserved bytes that were not used.
  void refund(uint64_t bytes) {
    if (const int64_t ns = time_ns(bytes)) free_at_ns_ -= ns;
  }

 private:
  static constexpr int64_t kSecondNs = 1'000'000'000;
  // Makes up for timers that fire late. It is also the largest burst.
  static constexpr int64_t kCreditNs = 5'000'000;

  std::atomic<uint64_t> rate_;  // 0: no limit
  std::atomic<int64_t> free_at_ns_ = 0;
};

}  // namespace kvxferd
