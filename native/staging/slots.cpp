#include "staging/slots.h"

#include <utility>

namespace kvxferd {
namespace {

struct MoverThread final : Sleeper {
  MoverThread(std::shared_ptr<Ring> ring, Direction direction)
      : ring(std::move(ring)), direction(direction) {}
  void wake() override { ring->queue(direction).doorbell.ring(); }

  const std::shared_ptr<Ring> ring;
  const Direction direction;
};

}  // namespace

Slots::Slots(std::shared_ptr<Ring> ring, Direction direction)
    : ring_(std::move(ring)),
      direction_(direction),
      queue_(ring_->queue(direction)),
      mover_(std::make_shared<MoverThread>(ring_, direction)),
      posted_(queue_.posted.load()),
      moved_ns_(now_ns()) {
  mover_->wake();  // the last daemon may have died between posting and ringing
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
  commons_->give_back(index(slot));
  borrowed_bytes_ -= commons_->ring->slot_bytes();
}

void Slots::use_commons(std::shared_ptr<Commons> commons, uint32_t loan) {
  if (!commons || commons_ || loan == 0 || loan > UINT16_MAX) {
    throw std::invalid_argument("there is no such loan");
  }
  commons_ = std::move(commons);
  loan_ = loan;
}

// The queue keeps room for an order in each of the ring's own slots.
bool Slots::can_borrow() const {
  return adopted_ && commons_ && commons_->any_free() &&
         borrowed_bytes_ / commons_->ring->slot_bytes() + count() < Ring::kSlotsMax;
}

uint32_t Slots::borrow() {
  borrowed_bytes_ += commons_->ring->slot_bytes();
  return loan_ << Ring::kLoanShift | commons_->take();
}

void Slots::abandon() {
  if (!commons_) return;
  std::vector<uint32_t> slots;
  for (const uint32_t slot : std::exchange(pending_, {})) {
    if (is_borrowed(slot)) slots.push_back(index(slot));
  }
  commons_->abandon(std::move(slots), ring_, posted_);
}

void Slots::post(uint32_t slot, uint32_t cell, uint64_t ticket, std::span<const Run> runs,
                 int64_t now, Wakeups& wakeups) {
  Order& order = this->order(slot);
  order.ticket = ticket;
  order.cell = cell;
  order.run_count = runs.size();
  std::ranges::copy(runs, order.runs);
  if (pending_.empty()) moved_ns_ = now;
  pending_.push_back(slot);
  queue_.slots[posted_ % Ring::kSlotsMax].store(slot);
  queue_.posted.store(++posted_);
  wakeups.add(mover_);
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
