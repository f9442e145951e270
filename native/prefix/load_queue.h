// Which of a rank's loads goes next. Needs the rank's lock.
//
// A load that the engine is blocked on comes first, and the others take turns. Only a look at
// every load tells which is awaited, or may pass the gate again. With many open, such reviews are
// spaced out, so that they take a fixed share of the time and a copy costs the same as with few.
#pragma once

#include <deque>
#include <unordered_map>

#include "prefix/load.h"

namespace kvxferd {

class LoadQueue {
 public:
  bool empty() const { return by_stream_.empty(); }
  // As of the last review.
  uint64_t wanted_bytes() const { return wanted_bytes_; }

  void add(std::shared_ptr<Load> load);
  Load* find(const Inbound& stream) const;
  // Returns false if it is too early for one, and lowers `due_ns` to its time.
  bool review(int64_t now, const GateRules& rules, int64_t& due_ns);

  // The first load in turn for which `choose` is true. The others wait for the next review.
  template <typename Choose>
  std::shared_ptr<Load> next(Choose choose) {
    while (!ready_.empty()) {
      std::shared_ptr<Load> load = std::move(ready_.front());
      ready_.pop_front();
      if (forget_if_over(*load)) continue;
      if (!choose(*load)) {
        waiting_.push_back(std::move(load));
        continue;
      }
      load->awaited() ? ready_.push_front(load) : ready_.push_back(load);
      return load;
    }
    return nullptr;
  }

 private:
  bool forget_if_over(const Load& load);

  std::deque<std::shared_ptr<Load>> ready_, waiting_;
  std::unordered_map<const Inbound*, Load*> by_stream_;
  int64_t reviewed_ns_ = 0;
  uint64_t wanted_bytes_ = 0;
};

}  // namespace kvxferd
