#include "dataplane/gate/rank_gate.h"

namespace kvxferd {

void RankGate::refresh() {
  const Lock lock(*mutex_);
  next_phase_ = progress_.read_phases(next_phase_, [&](Phase phase) {
    // An engine in another time namespace must not open a window in our future.
    phase.at_ns = std::clamp<int64_t>(phase.at_ns, 0, now_ns());
    trace(phase);
    observe(phase);
  });
  if (auto counts = progress_.dp_metadata().read(counts_version_)) counts_ = std::move(*counts);
}

void RankGate::trace(const Phase& next) {
  const Phase& last = phase();
  if (last.activity == Activity::kAttention) {
    trace_.add({SpanKind::kAttention, rank_, last.layer, 0, last.at_ns, next.at_ns});
  }
  if (next.step == last.step) return;
  if (!idle()) trace_.add({SpanKind::kStep, rank_, 0, 0, step_began_ns_, next.at_ns});
  step_began_ns_ = next.at_ns;
}

uint64_t RankGate::allow(Traffic traffic, Wait& wait, bool awaited, int64_t now) {
  uint64_t bytes = awaited || wait.late ? kUnlimited : budgeted_room(now);
  if (bytes == 0) {
    if (now < deadline_ns(wait.since_ns)) return 0;
    count_late(traffic, wait);
    bytes = kUnlimited;
  }
  if (!std::exchange(wait.begun, true)) {
    stats_.gate_waits[static_cast<size_t>(traffic)].observe(now - wait.since_ns);
  }
  return bytes;
}

void RankGate::count_late(Traffic traffic, Wait& wait) {
  if (!std::exchange(wait.late, true)) ++stats_.gate_deadlines[static_cast<size_t>(traffic)];
}

void RankGate::resume_all(int64_t now, Wakeups& wakeups) {
  for (Parked& parked : std::exchange(parked_, {})) parked.stream->resume(now, wakeups);
}

int64_t RankGate::review(int64_t now, Wakeups& wakeups) {
  if (parked_.empty()) return kNever;
  const bool open = budgeted_room(now) > 0;
  for (Parked& parked : std::exchange(parked_, {})) {
    if (open || now >= parked.until_ns || !parked.stream->can_wait()) {
      parked.stream->resume(now, wakeups);
    } else {
      parked_.push_back(std::move(parked));
    }
  }
  int64_t due = opens_after(now);
  for (const Parked& parked : parked_) due = std::min(due, parked.until_ns);
  return due;
}

}  // namespace kvxferd
