// Where frames lie until the receiving daemons have read them.
//
// A slot may be used again at any time. A reader that comes late gets bytes which fail the checksum
// in its descriptor.
#pragma once

#include <algorithm>
#include <mutex>
#include <string>

#include "transports/mooncake/descriptor.h"
#include "transports/mooncake/slots.h"

namespace kvxferd {

class Outbox {
 public:
  explicit Outbox(std::shared_ptr<Mapping> memory)
      : slots_(std::move(memory)), uses_(slots_.count()) {}

  // From now on this engine serves the memory, at that address of its own.
  void served_by(const std::string& engine, uint64_t address) {
    Place start{address, {}};
    if (engine.size() > start.engine.size()) throw std::invalid_argument("a name is too long");
    std::ranges::copy(engine, start.engine.begin());
    std::lock_guard lock(mutex_);
    start_ = start;
  }

  std::optional<uint32_t> take(const std::shared_ptr<Sleeper>& waiter, bool has_one) {
    std::lock_guard lock(mutex_);
    const auto slot = slots_.take(waiter, has_one);
    if (slot) uses_[*slot] = {waiter, now_ns()};
    return slot;
  }
  void give_back(uint32_t slot) {
    Wakeups wakeups;
    std::lock_guard lock(mutex_);
    uses_[slot] = {};
    slots_.give_back(slot, wakeups);
  }

  // Wakes the data connections that have had a slot for so long, to find it overdue. Or a frozen
  // receiver that no transfer waits for would keep its slots for good.
  void review(int64_t timeout_ns) {
    const int64_t now = now_ns();
    Wakeups wakeups;
    std::lock_guard lock(mutex_);
    for (Use& use : uses_) {
      if (now - use.since_ns <= timeout_ns) continue;
      if (auto holder = use.holder.lock()) {
        use.overdue = true;
        wakeups.add(std::move(holder));
      }
    }
  }
  bool overdue(uint32_t slot) {
    std::lock_guard lock(mutex_);
    return uses_[slot].overdue;
  }

  std::byte* data(uint32_t slot) const { return slots_.data(slot); }
  Place place_of(const std::byte* bytes) {
    std::lock_guard lock(mutex_);
    return {start_.address + (bytes - data(0)), start_.engine};
  }

 private:
  struct Use {
    std::weak_ptr<Sleeper> holder = {};
    int64_t since_ns = 0;
    bool overdue = false;
  };

  std::mutex mutex_;
  FrameSlots slots_;
  std::vector<Use> uses_;
  Place start_{};
};

}  // namespace kvxferd
