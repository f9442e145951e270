#include "ranks/rank_thread.h"

#include <sys/prctl.h>

#include "dataplane/worker.h"

namespace kvxferd {

constexpr int64_t kSleepNsMax = 60'000'000'000;
// Nothing wakes us when another rank leaves a part of its window unused.
constexpr int64_t kBudgetPollNs = 500'000;

RankThread::RankThread(std::shared_ptr<AttachedRank> rank)
    : rank_(std::move(rank)), copier_(std::make_shared<PoolCopier>(rank_)) {
  thread_ = start_thread("kvxferd-rank", [this] { run(); });
}

void RankThread::close() {
  if (stopping_.exchange(true)) return;
  rank_->progress->doorbell().force_ring();
  thread_.join();
  Wakeups wakeups;
  std::lock_guard lock(rank_->lock->mutex);
  copier_->clear();
  rank_->gate.clear();
  if (rank_->to_host) rank_->to_host->close(wakeups);
  if (dp_group_) std::exchange(dp_group_, nullptr)->leave(*rank_);
  if (rank_->to_device) rank_->to_device->close(wakeups);
  if (!rank_->direct_ring) return;
  rank_->to_peer->close(wakeups);
  rank_->from_peer->close(wakeups);
}

uint64_t RankThread::poke() {
  const uint64_t rounds = rounds_.load();
  rank_->progress->doorbell().force_ring();
  return rounds;
}

void RankThread::set_rules(const GateRules& rules) {
  Wakeups wakeups;
  std::lock_guard lock(rank_->lock->mutex);
  rank_->gate.set_rules(rules);
  rank_->gate.resume_all(now_ns(), wakeups);
  show_interest();
  wakeups.add(rank_->progress);
}

void RankThread::do_without_attention() {
  std::lock_guard lock(rank_->lock->mutex);
  always_needs_attention_ = false;
  show_interest();
}

void RankThread::follow_trace() {
  Wakeups wakeups;
  std::lock_guard lock(rank_->lock->mutex);
  show_interest();
  wakeups.add(rank_->progress);
}

bool RankThread::has_gated_copies() const {
  return rank_->gate.has_parked() || copier_->has_loads();
}

void RankThread::show_interest() {
  Interest interest = Interest::kSteps;
  if (always_needs_attention_ || rank_->gate.gates(Traffic::kSend)) interest = Interest::kPhases;
  if (has_gated_copies() || rank_->data_plane->trace.on()) interest = Interest::kWakeups;
  rank_->progress->interest().store(interest);
}

void RankThread::stagger(uint32_t index, uint32_t count) {
  std::lock_guard lock(rank_->lock->mutex);
  rank_->gate.stagger(index, count);
}

void RankThread::join(std::shared_ptr<DpGroup> dp_group, uint32_t dp, uint64_t token_bytes) {
  std::lock_guard lock(rank_->lock->mutex);
  rank_->dp = dp;
  rank_->token_bytes = token_bytes;
  dp_group_ = std::move(dp_group);
  dp_group_->join(*rank_);
}

void RankThread::use_shared_staging(uint32_t id) {
  std::lock_guard lock(rank_->lock->mutex);
  if (!dp_group_ || !rank_->to_host) throw std::invalid_argument("this rank has no shared staging");
  rank_->to_host->slots.use_shared_staging(dp_group_->shared_staging(), id);
}

void RankThread::use_direct_ring(std::shared_ptr<DirectRing> ring) {
  AttachedRank& rank = *rank_;
  DataPlane& data_plane = *rank.data_plane;
  std::lock_guard lock(rank.lock->mutex);
  if (!rank.to_host || rank.direct_ring)
    throw std::invalid_argument("this rank takes no such ring");
  rank.to_peer.emplace(rank.id, ring, rank.progress, data_plane.stats, nullptr);
  rank.from_peer.emplace(rank.id, ring, rank.progress, data_plane.events, data_plane.trace);
  rank.direct_ring = std::move(ring);
}

RankStatistics RankThread::statistics() const {
  AttachedRank& rank = *rank_;
  std::lock_guard lock(rank.lock->mutex);
  rank.gate.refresh();
  const auto granted = [](Allowance share) { return std::min(share.need, share.limit); };
  return {rank.gate.counts(),
          !rank.gate.idle(),
          dp_group_ ? granted(dp_group_->window(rank)) : rank.gate.rules().window_bytes,
          dp_group_ ? granted(dp_group_->staging(rank)) : 0,
          rank.demand(Traffic::kSend).waiting + rank.demand(Traffic::kSave).waiting,
          rank.moved};
}

void RankThread::watch(uint64_t sequence) {
  watched_sequence_ = sequence;
  rank_->progress->wake();
}

Copying RankThread::copying() const {
  auto fault = rank_->progress->fault();
  if (!rank_->to_host) return {std::move(fault)};
  const int64_t now = now_ns();
  std::lock_guard lock(rank_->lock->mutex);
  const ToDeviceStaging& in = *rank_->to_device;
  int64_t out_ns = rank_->to_host->slots.silence_ns(now), in_ns = in.slots.silence_ns(now);
  if (rank_->direct_ring) {
    out_ns = std::max(out_ns, rank_->to_peer->slots.silence_ns(now));
    in_ns = std::max(in_ns, rank_->from_peer->silence_ns(now));
  }
  return {std::move(fault), out_ns, in_ns, in.paused()};
}

bool RankThread::take_resumed() {
  if (!rank_->to_device) return false;
  std::lock_guard lock(rank_->lock->mutex);
  return rank_->to_device->take_resumed();
}

std::array<uint64_t, 3> RankThread::ring_bytes() const {
  if (!rank_->to_host) return {};
  std::lock_guard lock(rank_->lock->mutex);
  const Slots &out = rank_->to_host->slots, &in = rank_->to_device->slots;
  const uint64_t each = out.bytes_each();
  return {out.used() * each, in.used() * each, out.count() * each};
}

void RankThread::run() {
  prctl(PR_SET_TIMERSLACK, 1000);  // a stagger may be shorter than the default 50 us
  Doorbell& doorbell = rank_->progress->doorbell();
  for (uint32_t seen = doorbell.rings(); !stopping_; seen = doorbell.rings()) {
    rounds_.fetch_add(1, std::memory_order_relaxed);
    int64_t due = review();
    if (copier_->turn(due)) continue;
    if (const int64_t left = due - now_ns(); left > 0) {
      doorbell.wait(seen, std::min(left, kSleepNsMax));
    }
  }
}

// Returns when there is something to do even if nothing wakes us.
int64_t RankThread::review() {
  AttachedRank& rank = *rank_;
  DataPlane& data_plane = *rank.data_plane;
  const InlineTurns turns;
  Wakeups wakeups;
  std::lock_guard lock(rank.lock->mutex);
  // The engine wakes us for a phase only while that matters. Say so before reading the phases.
  show_interest();
  rank.gate.refresh();
  const int64_t now = now_ns();
  int64_t due = rank.gate.review(now, wakeups);
  if (has_gated_copies() && dp_group_ && dp_group_->window_may_grow(rank)) {
    due = std::min(due, now + kBudgetPollNs);
  }
  if (rank.to_host) due = std::min(due, rank.to_host->collect(now, wakeups));
  if (rank.to_device) due = std::min(due, rank.to_device->collect(now, wakeups));
  if (rank.direct_ring) {
    due = std::min(due, rank.to_peer->collect(now, wakeups));
    due = std::min(due, rank.from_peer->collect(now, wakeups));
  }
  // If Python has just set another, it also wakes us again.
  uint64_t watched = watched_sequence_;
  if (watched != 0 && rank.progress->passed_sequence() >= watched &&
      watched_sequence_.compare_exchange_strong(watched, 0)) {
    data_plane.events.report({EventKind::kPassed, rank.id, {}}, wakeups);
  }
  return due;
}

}  // namespace kvxferd
