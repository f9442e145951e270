// Slots towards the host that all device copiers of a DP group have pinned, in the form of a ring.
// The daemon lends them to whichever rank needs them. Thread-safe.
#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shm/ring.h"

namespace kvxferd {

class SharedStaging {
 public:
  explicit SharedStaging(std::shared_ptr<Ring> ring) : ring(std::move(ring)) {
    for (uint32_t slot = this->ring->all_slots(); slot-- > 0;) free_.push_back(slot);
  }

  // Without the slots that are abandoned.
  uint64_t bytes() {
    reclaim();
    std::lock_guard lock(mutex_);
    uint64_t slots = ring->all_slots() - lost_;
    for (const Abandoned& abandoned : abandoned_) slots -= abandoned.slots.size();
    return slots * ring->slot_bytes();
  }

  size_t free_slots() {
    reclaim();
    std::lock_guard lock(mutex_);
    return free_.size();
  }
  std::optional<uint32_t> take() {
    reclaim();
    std::lock_guard lock(mutex_);
    if (free_.empty()) return std::nullopt;
    const uint32_t slot = free_.back();
    free_.pop_back();
    return slot;
  }
  void give_back(uint32_t slot) {
    std::lock_guard lock(mutex_);
    free_.push_back(slot);
  }
  // A rank has left with open copy commands, so its device may still write these slots. They come
  // back if its device copier soon ends or counts `posted` commands as done. Otherwise they are
  // lost, since watching for longer would keep a dead rank's ring in memory.
  void abandon(std::vector<uint32_t> slots, std::shared_ptr<Ring> its_ring, uint32_t posted) {
    if (slots.empty()) return;
    std::lock_guard lock(mutex_);
    abandoned_.push_back({std::move(slots), std::move(its_ring), posted, now_ns() + kWatchNs});
  }

  void reclaim() {
    std::lock_guard lock(mutex_);
    std::erase_if(abandoned_, [&](const Abandoned& abandoned) {
      const Ring::Queue& queue = abandoned.ring->queue(Direction::kToHost);
      if (queue.retired || static_cast<int32_t>(queue.done - abandoned.posted) >= 0) {
        free_.insert(free_.end(), abandoned.slots.begin(), abandoned.slots.end());
        return true;
      }
      if (now_ns() < abandoned.watched_until_ns) return false;
      lost_ += abandoned.slots.size();
      return true;
    });
  }

  const std::shared_ptr<Ring> ring;

 private:
  static constexpr int64_t kWatchNs = 5'000'000'000;

  struct Abandoned {
    std::vector<uint32_t> slots;
    std::shared_ptr<Ring> ring;
    uint32_t posted;
    int64_t watched_until_ns;
  };

  std::mutex mutex_;
  std::vector<uint32_t> free_;
  std::vector<Abandoned> abandoned_;
  uint32_t lost_ = 0;
};

}  // namespace kvxferd
