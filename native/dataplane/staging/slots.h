// The daemon's end of one direction of a ring. Everything but data() needs the rank's lock.
#pragma once

#include <deque>
#include <memory>
#include <optional>
#include <vector>

#include "dataplane/common/plan.h"
#include "dataplane/staging/shared_staging.h"

namespace kvxferd {

// The engine's thread for one direction of a ring.
struct CopierThread final : Sleeper {
  CopierThread(std::shared_ptr<Ring> ring, Direction direction)
      : ring(std::move(ring)), direction(direction) {}
  void wake() override { ring->queue(direction).doorbell.ring(); }

  const std::shared_ptr<Ring> ring;
  const Direction direction;
};

class Slots {
 public:
  Slots(std::shared_ptr<Ring> ring, Direction direction);

  uint32_t count() const { return ring_->slots(); }
  uint32_t bytes_each() const { return ring_->slot_bytes(); }
  uint32_t used() const { return adopted_ ? count() - free_.size() : 0; }
  // How many slots keep one consumer busy.
  uint32_t depth() const { return count() / 4; }
  // These three also take a borrowed slot.
  std::byte* data(uint32_t slot) const { return ring_of(slot).slot(direction_, index(slot)); }
  CopyCommand& command(uint32_t slot) const {
    return ring_of(slot).command(direction_, index(slot));
  }
  Capacity capacity(uint32_t slot) const {
    return {ring_of(slot).slot_bytes(), CopyCommand::kRunsMax};
  }

  bool any_free();
  // The slot given back last: it is in the cache.
  uint32_t take();
  void give_back(uint32_t slot);

  // The device copier has pinned the shared staging, and knows it by this id.
  void use_shared_staging(std::shared_ptr<SharedStaging> shared, uint32_t id);
  bool can_borrow() const;
  // None if another rank was quicker.
  std::optional<uint32_t> borrow();
  // The rank leaves, perhaps with commands still open in borrowed slots.
  void abandon();
  static bool is_borrowed(uint32_t slot) { return slot >> Ring::kStagingIdShift != 0; }
  uint64_t borrowed_bytes() const { return borrowed_bytes_; }

  void post(uint32_t slot, Lease lease, std::span<const Run> runs, int64_t now, Wakeups& wakeups);
  // The next slot whose command is done. It stays taken.
  std::optional<uint32_t> next_done(int64_t now);
  // For how long the device copier has had commands and has finished none.
  int64_t silence_ns(int64_t now) const;

 private:
  static uint32_t index(uint32_t slot) { return slot & ((1 << Ring::kStagingIdShift) - 1); }
  const Ring& ring_of(uint32_t slot) const { return is_borrowed(slot) ? *shared_->ring : *ring_; }

  const std::shared_ptr<Ring> ring_;
  const Direction direction_;
  Ring::Queue& queue_;
  const std::shared_ptr<Sleeper> copier_;
  // A ring outlives a daemon. Its slots are ours once the device copier has done the old commands.
  bool adopted_ = false;
  uint32_t posted_;
  std::vector<uint32_t> free_;
  std::deque<uint32_t> pending_;
  int64_t moved_ns_;
  std::shared_ptr<SharedStaging> shared_;
  uint32_t shared_id_ = 0;
  std::atomic<uint64_t> borrowed_bytes_ = 0;  // the DP group reads it
};

}  // namespace kvxferd
