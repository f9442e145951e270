// How long a data thread stays awake for a stream's last layer, the only one that a user waits for.
// Pure.
//
// Waking a core that has halted takes as long as moving a small layer. Beside larger or slower
// layers that is too little to matter, and the thread sleeps.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

namespace kvxferd {

class LastLayer {
 public:
  static constexpr uint64_t kBytesMax = 1 << 20;
  static constexpr int64_t kIntervalNsMax = 1'500'000;

  LastLayer() = default;
  LastLayer(uint64_t stream_bytes, uint64_t layer_bytes, int64_t now)
      : left_bytes_(stream_bytes), bytes_(layer_bytes), frame_ns_(now) {}

  // Call for each frame. It keeps a thread awake once, for 1.5 times the pause between two layers.
  int64_t awake_until(uint64_t frame_bytes, int64_t now) {
    const bool was_due = left_bytes_ <= bytes_;
    left_bytes_ -= std::min(left_bytes_, frame_bytes);
    // A layer may come in several frames, so a long pause counts for a while.
    interval_ns_ = std::max(now - std::exchange(frame_ns_, now), interval_ns_ / 2);
    if (!was_due && left_bytes_ <= bytes_ && bytes_ <= kBytesMax && interval_ns_ <= kIntervalNsMax)
      until_ns_ = now + interval_ns_ + interval_ns_ / 2;
    return left_bytes_ > 0 ? until_ns_ : 0;
  }

 private:
  uint64_t left_bytes_ = 0;
  uint64_t bytes_ = 0;
  int64_t frame_ns_ = 0;
  int64_t interval_ns_ = 0;
  int64_t until_ns_ = 0;
};

}  // namespace kvxferd
