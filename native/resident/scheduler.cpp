#include "resident/scheduler.h"

#include <sys/prctl.h>

namespace kvxferd {
namespace {

constexpr int64_t kSleepNsMax = 60'000'000'000;
// Nobody rings when another rank leaves a part of its window unused.
constexpr int64_t kBudgetPollNs = 500'000;

}  // namespace

Scheduler::Scheduler(std::shared_ptr<Resident> resident)
    : resident_(std::move(resident)), copier_(std::make_shared<Copier>(resident_)) {
  thread_ = start_thread("kvxferd-rank", [this] { run(); });
}

void Scheduler::close() {
  if (stopping_.exchange(true)) return;
  resident_->pulse->doorbell().ring_loudly();
  thread_.join();
  Wakeups wakeups;
  std::lock_guard lock(resident_->hub->mutex);
  copier_->clear();
  resident_->keeper.clear();
  if (resident_->gathers) {
    resident_->gathers->collect(now_ns(), wakeups);  // gives back what it can of the commons
    resident_->gathers->slots.abandon();
    resident_->gathers->clear();
  }
  if (crew_) std::exchange(crew_, nullptr)->leave(*resident_);
  if (resident_->scatters) resident_->scatters->clear(wakeups);
}

uint64_t Scheduler::poke() {
  const uint64_t rounds = rounds_.load();
  resident_->pulse->doorbell().ring_loudly();
  return rounds;
}

void Scheduler::set_rules(const GateRules& rules) {
  Wakeups wakeups;
  std::lock_guard lock(resident_->hub->mutex);
  resident_->keeper.gate.set_rules(rules);
  resident_->keeper.resume_all(now_ns(), wakeups);
  wakeups.add(resident_->pulse);
}

void Scheduler::seat(uint32_t seat, uint32_t seats) {
  std::lock_guard lock(resident_->hub->mutex);
  resident_->keeper.gate.seat(seat, seats);
}

void Scheduler::join(std::shared_ptr<Crew> crew, Berth berth) {
  Resident& resident = *resident_;
  std::lock_guard lock(resident.hub->mutex);
  crew_ = std::move(crew);
  resident.berth = berth;
  resident.keeper.budget = [crew = crew_, &resident] { return crew->window(resident).limit; };
  if (resident.gathers) {
    resident.gathers->budget = [crew = crew_, &resident] { return crew->staging(resident).limit; };
  }
  crew_->join(resident);
}

void Scheduler::use_commons(uint32_t loan) {
  std::lock_guard lock(resident_->hub->mutex);
  if (!crew_ || !resident_->gathers) throw std::invalid_argument("this rank was lent no commons");
  resident_->gathers->slots.use_commons(crew_->commons, loan);
}

Standing Scheduler::standing() const {
  Resident& resident = *resident_;
  std::lock_guard lock(resident.hub->mutex);
  Gatekeeper& keeper = resident.keeper;
  keeper.refresh();
  const auto granted = [](Allowance allowance) {
    return std::min(allowance.need, allowance.limit);
  };
  return {keeper.counts(),
          !keeper.gate.idle(),
          crew_ ? granted(crew_->window(resident)) : keeper.gate.rules().window_bytes,
          crew_ ? granted(crew_->staging(resident)) : 0,
          resident.demand(Traffic::kSend).waiting + resident.demand(Traffic::kSave).waiting,
          resident.moved};
}

void Scheduler::watch(uint64_t mark) {
  {
    std::lock_guard lock(resident_->hub->mutex);
    watched_mark_ = mark;
  }
  wake();
}

Copying Scheduler::copying() const {
  auto fault = resident_->pulse->fault();
  if (!resident_->gathers) return {std::move(fault)};
  const int64_t now = now_ns();
  std::lock_guard lock(resident_->hub->mutex);
  const Scatters& scatters = *resident_->scatters;
  return {std::move(fault), resident_->gathers->slots.silence_ns(now),
          scatters.slots.silence_ns(now), scatters.paused(), scatters.holds_up_a_lane()};
}

bool Scheduler::take_resumed() {
  std::lock_guard lock(resident_->hub->mutex);
  return resident_->scatters && resident_->scatters->take_resumed();
}

std::array<uint64_t, 3> Scheduler::ring_bytes() const {
  if (!resident_->gathers) return {};
  std::lock_guard lock(resident_->hub->mutex);
  const Slots &out = resident_->gathers->slots, &in = resident_->scatters->slots;
  const uint64_t each = out.bytes_each();
  return {out.used() * each, in.used() * each, out.count() * each};
}

void Scheduler::run() {
  prctl(PR_SET_TIMERSLACK, 1000);  // a stagger may be shorter than the default 50 us
  Doorbell& doorbell = resident_->pulse->doorbell();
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
int64_t Scheduler::review() {
  Resident& resident = *resident_;
  Hub& hub = *resident.hub;
  Wakeups wakeups;
  std::lock_guard lock(hub.mutex);
  // The engine wakes us for a phase only while that matters. Say so before reading the phases.
  resident.pulse->listen(resident.keeper.has_parked() || copier_->has_loads() || hub.trace.on());
  resident.keeper.refresh();
  const int64_t now = now_ns();
  int64_t due = resident.keeper.review(now, wakeups);
  const bool held = resident.keeper.has_parked() || copier_->has_loads();
  if (held && crew_ && crew_->window_may_grow(resident)) due = std::min(due, now + kBudgetPollNs);
  if (resident.gathers) due = std::min(due, resident.gathers->collect(now, wakeups));
  if (resident.scatters) due = std::min(due, resident.scatters->collect(now, wakeups));
  if (watched_mark_ != 0 && resident.pulse->marks_passed() >= watched_mark_) {
    watched_mark_ = 0;
    hub.report({EventKind::kPassed, resident.id, {}}, wakeups);
  }
  return due;
}

}  // namespace kvxferd
