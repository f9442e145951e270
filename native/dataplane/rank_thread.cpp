#include "dataplane/rank_thread.h"

#include <sys/prctl.h>

namespace kvxferd {
namespace {

constexpr int64_t kSleepNsMax = 60'000'000'000;
// Nobody rings when another rank leaves a part of its window unused.
constexpr int64_t kBudgetPollNs = 500'000;

}  // namespace

RankThread::RankThread(std::shared_ptr<AttachedRank> attached)
    : attached_(std::move(attached)), copier_(std::make_shared<PoolCopier>(attached_)) {
  thread_ = start_thread("kvxferd-rank", [this] { run(); });
}

void RankThread::close() {
  if (stopping_.exchange(true)) return;
  attached_->device_progress->doorbell().ring_loudly();
  thread_.join();
  Wakeups wakeups;
  std::lock_guard lock(attached_->data_plane->mutex);
  copier_->clear();
  attached_->keeper.clear();
  if (attached_->gathers) {
    attached_->gathers->collect(now_ns(), wakeups);  // gives back what it can of the shared staging
    attached_->gathers->slots.abandon();
    attached_->gathers->clear();
  }
  if (dp_group_) std::exchange(dp_group_, nullptr)->leave(*attached_);
  if (attached_->scatters) attached_->scatters->clear(wakeups);
}

uint64_t RankThread::poke() {
  const uint64_t rounds = rounds_.load();
  attached_->device_progress->doorbell().ring_loudly();
  return rounds;
}

void RankThread::set_rules(const GateRules& rules) {
  Wakeups wakeups;
  std::lock_guard lock(attached_->data_plane->mutex);
  attached_->keeper.gate.set_rules(rules);
  attached_->keeper.resume_all(now_ns(), wakeups);
  wakeups.add(attached_->device_progress);
}

void RankThread::seat(uint32_t seat, uint32_t seats) {
  std::lock_guard lock(attached_->data_plane->mutex);
  attached_->keeper.gate.seat(seat, seats);
}

void RankThread::join(std::shared_ptr<DpGroup> dp_group, DpMember dp_member) {
  AttachedRank& attached = *attached_;
  std::lock_guard lock(attached.data_plane->mutex);
  dp_group_ = std::move(dp_group);
  attached.dp_member = dp_member;
  attached.keeper.budget = [dp_group = dp_group_, &attached] {
    return dp_group->window(attached).limit;
  };
  if (attached.gathers) {
    attached.gathers->budget = [dp_group = dp_group_, &attached] {
      return dp_group->staging(attached).limit;
    };
  }
  dp_group_->join(attached);
}

void RankThread::use_shared_staging(uint32_t loan) {
  std::lock_guard lock(attached_->data_plane->mutex);
  if (!dp_group_ || !attached_->gathers)
    throw std::invalid_argument("this rank was lent no shared staging");
  attached_->gathers->slots.use_shared_staging(dp_group_->shared_staging, loan);
}

RankStatistics RankThread::standing() const {
  AttachedRank& attached = *attached_;
  std::lock_guard lock(attached.data_plane->mutex);
  Gatekeeper& keeper = attached.keeper;
  keeper.refresh();
  const auto granted = [](Allowance allowance) {
    return std::min(allowance.need, allowance.limit);
  };
  return {keeper.counts(),
          !keeper.gate.idle(),
          dp_group_ ? granted(dp_group_->window(attached)) : keeper.gate.rules().window_bytes,
          dp_group_ ? granted(dp_group_->staging(attached)) : 0,
          attached.demand(Traffic::kSend).waiting + attached.demand(Traffic::kSave).waiting,
          attached.moved};
}

void RankThread::watch(uint64_t mark) {
  {
    std::lock_guard lock(attached_->data_plane->mutex);
    watched_mark_ = mark;
  }
  wake();
}

Copying RankThread::copying() const {
  auto fault = attached_->device_progress->fault();
  if (!attached_->gathers) return {std::move(fault)};
  const int64_t now = now_ns();
  std::lock_guard lock(attached_->data_plane->mutex);
  const Scatters& scatters = *attached_->scatters;
  return {std::move(fault), attached_->gathers->slots.silence_ns(now),
          scatters.slots.silence_ns(now), scatters.paused(), scatters.holds_up_a_data_connection()};
}

bool RankThread::take_resumed() {
  std::lock_guard lock(attached_->data_plane->mutex);
  return attached_->scatters && attached_->scatters->take_resumed();
}

std::array<uint64_t, 3> RankThread::ring_bytes() const {
  if (!attached_->gathers) return {};
  std::lock_guard lock(attached_->data_plane->mutex);
  const Slots &out = attached_->gathers->slots, &in = attached_->scatters->slots;
  const uint64_t each = out.bytes_each();
  return {out.used() * each, in.used() * each, out.count() * each};
}

void RankThread::run() {
  prctl(PR_SET_TIMERSLACK, 1000);  // a stagger may be shorter than the default 50 us
  Doorbell& doorbell = attached_->device_progress->doorbell();
  for (uint32_t seen = doorbell.rings(); !stopping_; seen = doorbell.rings()) {
    rounds_.fetch_add(1, std::memory_order_relaxed);
    int64_t due = review();
    if (copier_->turn(due)) continue;
    if (const int64_t left = due - now_ns(); left > 0) {
      doorbell.wait(seen, std::min(left, kSleepNsMax));
    }
  }
}

// Returns when there is something to do even if nobody rings.
int64_t RankThread::review() {
  AttachedRank& attached = *attached_;
  DataPlane& data_plane = *attached.data_plane;
  Wakeups wakeups;
  std::lock_guard lock(data_plane.mutex);
  // The engine wakes us for a phase only while that matters. Say so before reading the phases.
  attached.device_progress->listen(attached.keeper.has_parked() || copier_->has_loads() ||
                                   data_plane.trace.on());
  attached.keeper.refresh();
  const int64_t now = now_ns();
  int64_t due = attached.keeper.review(now, wakeups);
  const bool held = attached.keeper.has_parked() || copier_->has_loads();
  if (held && dp_group_ && dp_group_->window_may_grow(attached))
    due = std::min(due, now + kBudgetPollNs);
  if (attached.gathers) due = std::min(due, attached.gathers->collect(now, wakeups));
  if (attached.scatters) due = std::min(due, attached.scatters->collect(now, wakeups));
  if (watched_mark_ != 0 && attached.device_progress->marks_passed() >= watched_mark_) {
    watched_mark_ = 0;
    data_plane.report({EventKind::kPassed, attached.id, {}}, wakeups);
  }
  return due;
}

}  // namespace kvxferd
