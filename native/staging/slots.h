// The daemon's end of one direction of a ring. Everything but data() needs the hub's lock.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "base/ring.h"

namespace kvxferd {

class Slots {
 public:
  Slots(std::shared_ptr<Ring> ring, Direction direction);

  uint32_t count() const { return ring_->slots(); }
  uint32_t bytes_each() const { return ring_->slot_bytes(); }
  uint32_t used() const { return adopted_ ? count() - free_.size() : 0; }
  // How many slots keep one consumer busy.
  uint32_t depth() const { return count() / 4; }
  std::byte* data(uint32_t slot) const { return ring_->slot(direction_, slot); }
  const Order& order(uint32_t slot) const { return ring_->order(direction_, slot); }

  bool any_free();
  // The slot given back last: it is in the cache.
  uint32_t take();
  void give_back(uint32_t slot) { free_.push_back(slot); }

  void post(uint32_t slot, uint32_t cell, uint64_t ticket, std::span<const Run> runs, int64_t now,
            Wakeups& wakeups);
  // The next slot whose order is done. It stays taken.
  std::optional<uint32_t> next_done(int64_t now);
  // For how long the mover has had orders and has finished none.
  int64_t silence_ns(int64_t now) const;

 private:
  const std::shared_ptr<Ring> ring_;
  const Direction direction_;
  Ring::Queue& queue_;
  const std::shared_ptr<Sleeper> mover_;
  // A ring outlives a daemon. Its slots are ours once the mover is through with the old orders.
  bool adopted_ = false;
  uint32_t posted_;
  std::vector<uint32_t> free_;
  std::deque<uint32_t> pending_;
  int64_t moved_ns_;
};

}  // namespace kvxferd
