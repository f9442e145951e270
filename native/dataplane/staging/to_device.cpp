#include "dataplane/staging/to_device.h"

namespace kvxferd {

// Longer than a busy machine keeps a device copier from its core, since dropped frames cross the
// link twice.
constexpr int64_t kPauseNs = 100'000'000;

ToDeviceStaging::ToDeviceStaging(uint64_t rank, std::shared_ptr<Ring> ring,
                                 std::shared_ptr<Sleeper> collector, Events& events, Stats& stats,
                                 Trace& trace)
    : slots(std::move(ring), Direction::kToDevice),
      rank_(rank),
      collector_(std::move(collector)),
      events_(events),
      stats_(stats),
      trace_(trace),
      writes_(slots.count()) {}

std::optional<uint32_t> ToDeviceStaging::take(Origin origin, const std::shared_ptr<Sleeper>& waiter,
                                              Wakeups& wakeups) {
  const bool load = origin.is_load();
  const bool within_quota =
      load ? loading_ < slots.depth() : slots.used() - loading_ < slots.count() - slots.depth();
  if (!within_quota || !slots.any_free()) {
    await_slot(origin, waiter, wakeups);
    return std::nullopt;
  }
  loading_ += load;
  const uint32_t slot = slots.take();
  writes_[slot].origin = origin;
  return slot;
}

void ToDeviceStaging::give_back(uint32_t slot, Wakeups& wakeups) {
  loading_ -= writes_[slot].origin.is_load();
  writes_[slot].stream.reset();
  slots.give_back(slot);
  wake_waiters(wakeups);
}

void ToDeviceStaging::await_slot(Origin origin, const std::shared_ptr<Sleeper>& waiter,
                                 Wakeups& wakeups) {
  if (std::ranges::find(waiters_, waiter) != waiters_.end()) return;
  waiters_.push_back(waiter);
  if (origin.is_load()) return;
  connection_waits_ = true;
  ++stats_.ring_waits[1];
  if (!std::exchange(watching_, true)) wakeups.add(collector_);
}

void ToDeviceStaging::wake_waiters(Wakeups& wakeups) {
  for (auto& waiter : waiters_) wakeups.add(std::move(waiter));
  waiters_.clear();
  connection_waits_ = false;
}

int64_t ToDeviceStaging::collect(int64_t now, Wakeups& wakeups) {
  while (const auto slot = slots.next_done(now)) {
    const StagedWrite& write = writes_[*slot];
    const CopyCommand& done = slots.command(*slot);
    trace_.add(SpanKind::kToDevice, rank_, write.pieces, done.started_ns, done.finished_ns);
    write.stream->written(write, now, wakeups);
    give_back(*slot, wakeups);
  }
  if (slots.used() == 0 && slots.any_free()) wake_waiters(wakeups);  // a ring just adopted
  return watching_ ? watch_copier(now, wakeups) : kNever;
}

int64_t ToDeviceStaging::watch_copier(int64_t now, Wakeups& wakeups) {
  if (slots.any_free() && slots.used() == loading_) {
    watching_ = false;
    if (std::exchange(paused_, false)) ask_again(wakeups);
    return kNever;
  }
  const int64_t silence = slots.silence_ns(now);
  if (silence < kPauseNs) return now + kPauseNs - silence;
  if (connection_waits_ && !std::exchange(paused_, true)) wake_waiters(wakeups);
  return now + kPauseNs;
}

void ToDeviceStaging::ask_again(Wakeups& wakeups) {
  if (!std::exchange(resumed_, true)) events_.report({EventKind::kPassed, rank_, {}}, wakeups);
}

void ToDeviceStaging::close(Wakeups& wakeups) {
  for (StagedWrite& write : writes_) write.stream.reset();
  wake_waiters(wakeups);
}

}  // namespace kvxferd
