#include "staging/scatters.h"

#include "transfer/inbound.h"

namespace kvxferd {

Scatters::Scatters(Hub& hub, uint64_t resident, std::shared_ptr<Ring> ring)
    : slots(std::move(ring), Direction::kToDevice),
      hub_(hub),
      resident_(resident),
      landings_(slots.count()) {}

std::optional<uint32_t> Scatters::take(Origin origin, const std::shared_ptr<Sleeper>& waiter) {
  const bool load = origin == Origin::kPrefixPool;
  const bool within_quota =
      load ? loading_ < slots.depth() : slots.used() - loading_ < slots.count() - slots.depth();
  if (!within_quota || !slots.any_free()) {
    await_slot(origin, waiter);
    return std::nullopt;
  }
  loading_ += load;
  const uint32_t slot = slots.take();
  landings_[slot].origin = origin;
  return slot;
}

void Scatters::give_back(uint32_t slot, Wakeups& wakeups) {
  loading_ -= landings_[slot].origin == Origin::kPrefixPool;
  landings_[slot].stream.reset();
  slots.give_back(slot);
  wake_waiters(wakeups);
}

void Scatters::await_slot(Origin origin, const std::shared_ptr<Sleeper>& waiter) {
  if (std::ranges::find(waiters_, waiter) != waiters_.end()) return;
  waiters_.push_back(waiter);
  if (origin == Origin::kPrefixPool) return;
  lane_waits_ = true;
  ++hub_.stats.ring_waits[1];
}

void Scatters::wake_waiters(Wakeups& wakeups) {
  for (auto& waiter : waiters_) wakeups.add(std::move(waiter));
  waiters_.clear();
  lane_waits_ = false;
}

void Scatters::collect(int64_t now, Wakeups& wakeups) {
  while (const auto slot = slots.next_done(now)) {
    const Landing& landing = landings_[*slot];
    const Order& order = slots.order(*slot);
    hub_.trace.add(SpanKind::kToDevice, resident_, landing.pieces, order.started_ns,
                   order.finished_ns);
    landing.stream->landed(landing, now, wakeups);
    give_back(*slot, wakeups);
  }
  if (slots.used() == 0 && slots.any_free()) wake_waiters(wakeups);  // a ring just adopted
}

void Scatters::clear(Wakeups& wakeups) {
  for (Landing& landing : landings_) landing.stream.reset();
  wake_waiters(wakeups);
}

}  // namespace kvxferd
