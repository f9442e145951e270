// Which bytes of a stream have come, in any order, since data connections overtake each other.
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

  // Takes back [begin, end), all of which has been added.
  void remove(uint64_t begin, uint64_t end) {
    if (begin < prefix_) {
      if (end < prefix_) islands_.insert(islands_.begin(), {end, prefix_});
      prefix_ = begin;
      return;
    }
    auto island = std::ranges::upper_bound(islands_, begin, {}, &Island::end);
    const Island before{island->begin, begin}, after{end, island->end};
    island = islands_.erase(island);
    if (after.begin < after.end) island = islands_.insert(island, after);
    if (before.begin < before.end) islands_.insert(island, before);
  }

  // [0, prefix()) has come.
  uint64_t prefix() const { return prefix_; }
  // How many bytes from `begin` on have come, without a gap; and how many have not.
  uint64_t present_from(uint64_t begin) const {
    if (begin < prefix_) return prefix_ - begin;
    const auto next = std::ranges::upper_bound(islands_, begin, {}, &Island::end);
    return next != islands_.end() && next->begin <= begin ? next->end - begin : 0;
  }
  uint64_t absent_from(uint64_t begin) const {
    if (present_from(begin) > 0) return 0;
    const auto next = std::ranges::upper_bound(islands_, begin, {}, &Island::end);
    return next == islands_.end() ? UINT64_MAX : next->begin - begin;
  }

 private:
  // Far above the number of frames that all data connections' socket buffers can hold.
  static constexpr size_t kIslandsMax = 1 << 16;

  struct Island {
    uint64_t begin, end;
  };

  uint64_t prefix_ = 0;
  std::vector<Island> islands_;
};

}  // namespace kvxferd
