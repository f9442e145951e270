// Which bytes of a stream have come. Lanes overtake each other, so they come in any order.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace kvxferd {

class Coverage {
 public:
  // Adds [begin, end). Refuses a range that overlaps an earlier one, so no byte is counted twice.
  bool add(uint64_t begin, uint64_t end) {
    if (begin < prefix_) return false;
    const auto next = std::ranges::upper_bound(islands_, begin, {}, &Island::end);
    if (next != islands_.end() && next->begin < end) return false;
    const bool joins_next = next != islands_.end() && next->begin == end;
    uint64_t& previous_end = next == islands_.begin() ? prefix_ : std::prev(next)->end;
    if (previous_end == begin) {
      previous_end = joins_next ? next->end : end;
      if (joins_next) islands_.erase(next);
    } else if (joins_next) {
      next->begin = begin;
    } else {
      if (islands_.size() >= kIslandsMax) return false;
      islands_.insert(next, {begin, end});
    }
    return true;
  }

 private:
  // Far above the number of frames that all lanes' socket buffers can hold.
  static constexpr size_t kIslandsMax = 1 << 16;

  struct Island {
    uint64_t begin, end;
  };

  uint64_t prefix_ = 0;  // [0, prefix_) has come
  std::vector<Island> islands_;
};

}  // namespace kvxferd
