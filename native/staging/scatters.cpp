#include "staging/scatters.h"

#include "dataplane/inbound.h"

namespace kvxferd {
namespace {

// Longer than a busy machine keeps a device copier from its core, since dropped frames cross the
// link twice.
constexpr int64_t kPauseNs = 100'000'000;

}  // namespace

Scatters::Scatters(DataPlane& data_plane, uint64_t attached, std::shared_ptr<Ring> ring,
                   std::shared_ptr<Sleeper> thread)
    : slots(std::move(ring), Direction::kToDevice),
      data_plane_(data_plane),
      attached_(attached),
      thread_(std::move(thread)),
      landings_(slots.count()) {}

std::optional<uint32_t> Scatters::take(Origin origin, const std::shared_ptr<Sleeper>& waiter,
                                       Wakeups& wakeups) {
  const bool load = origin == Origin::kPrefixPool;
  const bool within_quota =
      load ? loading_ < slots.depth() : slots.used() - loading_ < slots.count() - slots.depth();
  if (!within_quota || !slots.any_free()) {
    await_slot(origin, waiter, wakeups);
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

void Scatters::await_slot(Origin origin, const std::shared_ptr<Sleeper>& waiter, Wakeups& wakeups) {
  if (std::ranges::find(waiters_, waiter) != waiters_.end()) return;
  waiters_.push_back(waiter);
  if (origin == Origin::kPrefixPool) return;
  data_connection_waits_ = true;
  ++data_plane_.stats.ring_waits[1];
  if (!std::exchange(watching_, true)) wakeups.add(thread_);
}

void Scatters::wake_waiters(Wakeups& wakeups) {
  for (auto& waiter : waiters_) wakeups.add(std::move(waiter));
  waiters_.clear();
  data_connection_waits_ = false;
}

int64_t Scatters::collect(int64_t now, Wakeups& wakeups) {
  while (const auto slot = slots.next_done(now)) {
    const Landing& landing = landings_[*slot];
    const Order& order = slots.order(*slot);
    data_plane_.trace.add(SpanKind::kToDevice, attached_, landing.pieces, order.started_ns,
                          order.finished_ns);
    landing.stream->landed(landing, now, wakeups);
    give_back(*slot, wakeups);
  }
  if (slots.used() == 0 && slots.any_free()) wake_waiters(wakeups);  // a ring just adopted
  return watching_ ? watch_device_copier(now, wakeups) : kNever;
}

int64_t Scatters::watch_device_copier(int64_t now, Wakeups& wakeups) {
  if (slots.any_free() && slots.used() == loading_) {
    watching_ = false;
    if (std::exchange(paused_, false) && !std::exchange(resumed_, true)) {
      data_plane_.report({EventKind::kPassed, attached_, {}}, wakeups);
    }
    return kNever;
  }
  const int64_t silence = slots.silence_ns(now);
  if (silence < kPauseNs) return now + kPauseNs - silence;
  if (data_connection_waits_ && !std::exchange(paused_, true)) wake_waiters(wakeups);
  return now + kPauseNs;
}

void Scatters::clear(Wakeups& wakeups) {
  for (Landing& landing : landings_) landing.stream.reset();
  wake_waiters(wakeups);
}

}  // namespace kvxferd
