// Decides whose frame goes next, among the streams that wait for one link or one ring. Pure.
//
// The shortest goes first, and equally long ones take turns. So that none starves, the one that has
// waited longest is overtaken only so many times in a row.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace kvxferd {

template <typename Stream>
class ShortestFirst {
 public:
  static constexpr uint32_t kOvertakesMax = 15;

  bool empty() const { return by_arrival_.empty(); }
  size_t size() const { return by_arrival_.size(); }
  uint64_t shortest() const { return by_length_.begin()->first; }

  // What pop() would give.
  const Stream& next() const {
    if (overtakes_ == kOvertakesMax) return by_arrival_.begin()->second.stream;
    return by_arrival_.at(by_length_.begin()->second).stream;
  }

  void push(Stream stream, uint64_t length) {
    by_arrival_.emplace_hint(by_arrival_.end(), ++arrivals_, Waiting{std::move(stream), length});
    by_length_.emplace(length, arrivals_);
  }

  Stream pop() {
    auto next = by_arrival_.find(by_length_.begin()->second);
    if (next == by_arrival_.begin() || overtakes_++ == kOvertakesMax) {
      next = by_arrival_.begin();
      overtakes_ = 0;
    }
    by_length_.erase({next->second.length, next->first});
    return std::move(by_arrival_.extract(next).mapped().stream);
  }

 private:
  struct Waiting {
    Stream stream;
    uint64_t length;
  };

  std::map<uint64_t, Waiting> by_arrival_;
  std::set<std::pair<uint64_t, uint64_t>> by_length_;  // and arrival
  uint64_t arrivals_ = 0;
  uint32_t overtakes_ = 0;
};

}  // namespace kvxferd
