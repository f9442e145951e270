#include "dataplane/staging/slots.h"

#include <utility>

namespace kvxferd {

Slots::Slots(std::shared_ptr<Ring> ring, Direction direction)
    : ring_(std::move(ring)),
      direction_(direction),
      queue_(ring_->queue(direction)),
      copier_(std::make_shared<CopierThread>(ring_, direction)),
      posted_(queue_.posted.load()),
      moved_ns_(now_ns()) {
  copier_->wake();  // the last daemon may have died between posting and ringing
}

bool Slots::any_free() {
  if (!adopted_ && queue_.done.load() == posted_) {
    adopted_ = true;
    for (uint32_t slot = count(); slot-- > 0;) free_.push_back(slot);
  }
  return !free_.empty();
}

uint32_t Slots::take() {
  const uint32_t slot = free_.back();
  free_.pop_back();
  return slot;
}

void Slots::give_back(uint32_t slot) {
  if (!is_borrowed(slot)) return free_.push_back(slot);
  shared_->give_back(index(slot));
  borrowed_bytes_ -= shared_->ring->slot_bytes();
}

void Slots::use_shared_staging(std::shared_ptr<SharedStaging> shared, uint32_t id) {
  if (!shared || shared_ || id == 0 || id > UINT16_MAX) {
    throw std::invalid_argument("no shared staging has that id");
  }
  shared_ = std::move(shared);
  shared_id_ = id;
}

// The queue keeps room for a command in each of the ring's own slots.
bool Slots::can_borrow() const {
  return adopted_ && shared_ && shared_->free_slots() > 0 &&
         borrowed_bytes_ / shared_->ring->slot_bytes() + count() < Ring::kSlotsMax;
}

std::optional<uint32_t> Slots::borrow() {
  const auto slot = shared_->take();
  if (!slot) return std::nullopt;
  borrowed_bytes_ += shared_->ring->slot_bytes();
  return shared_id_ << Ring::kStagingIdShift | *slot;
}

void Slots::abandon() {
  if (!shared_) return;
  std::vector<uint32_t> slots;
  for (const uint32_t slot : std::exchange(pending_, {})) {
    if (is_borrowed(slot)) slots.push_back(index(slot));
  }
  shared_->abandon(std::move(slots), ring_, posted_);
}

void Slots::post(uint32_t slot, Lease lease, std::span<const Run> runs, int64_t now,
                 Wakeups& wakeups) {
  command(slot).set(lease, runs);
  if (pending_.empty()) moved_ns_ = now;
  pending_.push_back(slot);
  queue_.slots[posted_ % Ring::kSlotsMax].store(slot);
  queue_.posted.store(++posted_);
  wakeups.add(copier_);
}

std::optional<uint32_t> Slots::next_done(int64_t now) {
  if (posted_ - queue_.done.load() >= pending_.size()) return std::nullopt;
  const uint32_t slot = pending_.front();
  pending_.pop_front();
  moved_ns_ = now;
  return slot;
}

int64_t Slots::silence_ns(int64_t now) const {
  const uint32_t undone = posted_ - queue_.done.load();
  return undone > 0 && undone >= pending_.size() ? now - moved_ns_ : 0;
}

}  // namespace kvxferd
