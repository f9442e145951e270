#include "gate/gatekeeper.h"

#include "dataplane/outbound.h"

namespace kvxferd {

void Gatekeeper::refresh() {
  next_phase_ = device_progress_->read_phases(next_phase_, [&](Phase phase) {
    // An engine in another time namespace must not open a window in our future.
    phase.at_ns = std::clamp<int64_t>(phase.at_ns, 0, now_ns());
    trace(phase);
    gate.observe(phase);
  });
  const DpMetadata* const dp_metadata = device_progress_->dp_metadata();
  if (auto counts = dp_metadata ? dp_metadata->read(edition_) : std::nullopt)
    counts_ = std::move(*counts);
}

void Gatekeeper::trace(const Phase& next) {
  const Phase& last = gate.phase();
  if (last.activity == Activity::kAttention) {
    data_plane_.trace.add({SpanKind::kAttention, attached_, last.layer, 0, last.at_ns, next.at_ns});
  }
  if (next.step == last.step) return;
  if (!gate.idle())
    data_plane_.trace.add({SpanKind::kStep, attached_, 0, 0, step_began_ns_, next.at_ns});
  step_began_ns_ = next.at_ns;
}

uint64_t Gatekeeper::allow(Traffic traffic, Wait& wait, bool awaited, int64_t now) {
  uint64_t room = awaited || wait.late ? kUnlimited : this->room(now);
  if (room == 0) {
    if (now < deadline_ns(wait.since_ns)) return 0;
    count_late(traffic, wait);
    room = kUnlimited;
  }
  if (!std::exchange(wait.begun, true)) {
    data_plane_.stats.gate_waits[static_cast<size_t>(traffic)].observe(now - wait.since_ns);
  }
  return room;
}

void Gatekeeper::count_late(Traffic traffic, Wait& wait) {
  if (!std::exchange(wait.late, true))
    ++data_plane_.stats.gate_deadlines[static_cast<size_t>(traffic)];
}

void Gatekeeper::park(std::shared_ptr<Outbound> stream, int64_t until_ns, Wakeups& wakeups) {
  parked_.push_back({std::move(stream), until_ns});
  wakeups.add(device_progress_);
}

void Gatekeeper::resume_all(int64_t now, Wakeups& wakeups) {
  for (Parked& parked : std::exchange(parked_, {})) parked.stream->resume(now, wakeups);
}

int64_t Gatekeeper::review(int64_t now, Wakeups& wakeups) {
  if (parked_.empty()) return kNever;
  const bool open = room(now) > 0;
  for (Parked& parked : std::exchange(parked_, {})) {
    if (open || now >= parked.until_ns || !parked.stream->can_wait()) {
      parked.stream->resume(now, wakeups);
    } else {
      parked_.push_back(std::move(parked));
    }
  }
  int64_t due = gate.opens_after(now);
  for (const Parked& parked : parked_) due = std::min(due, parked.until_ns);
  return due;
}

}  // namespace kvxferd
