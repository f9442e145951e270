// One rank's gate at work: it follows the engine, and keeps the streams that wait for a window.
//
// The gate is a matter of timing only: whatever the engine is blocked on passes, and so does
// whatever has waited for the deadline. Needs the rank's lock. What the DP group reads, from any
// member's thread, also has a lock that the group's gates share.
#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "dataplane/common/trace.h"
#include "dataplane/gate/gate.h"

namespace kvxferd {

// One layer of one transfer, at the gate.
struct Wait {
  int64_t since_ns = 0;
  bool begun = false;  // some of its bytes have passed
  bool late = false;
};

// What the gate needs of a stream that it has stopped.
class GatedStream {
 public:
  virtual ~GatedStream() = default;
  // False once it is closed, or the engine is blocked on it.
  virtual bool can_wait() const = 0;
  virtual void resume(int64_t now, Wakeups& wakeups) = 0;
};

class RankGate : private Gate {
 public:
  // A budget, which is asked for under this lock, refreshes the group's other gates.
  using Mutex = std::recursive_mutex;

  RankGate(uint64_t rank, DeviceProgress& progress, const GateRules& rules, Stats& stats,
           Trace& trace)
      : Gate(rules), rank_(rank), progress_(progress), stats_(stats), trace_(trace) {}

  // Before any other thread knows of this gate. `budget` is a window's, in place of the rules' own.
  void join_group(std::shared_ptr<Mutex> mutex, std::function<uint64_t()> budget) {
    mutex_ = std::move(mutex);
    budget_ = std::move(budget);
  }
  // For a caller that holds the group's lock.
  const Gate& state() const { return *this; }
  const StepCounts& counts_in_place() const { return counts_; }

  using Gate::rules;
  void set_rules(const GateRules& rules) {
    const Lock lock(*mutex_);
    Gate::set_rules(rules);
  }
  void stagger(uint32_t index, uint32_t count) {
    const Lock lock(*mutex_);
    Gate::stagger(index, count);
  }
  void spend(uint64_t bytes) {
    const Lock lock(*mutex_);
    Gate::spend(bytes);
  }
  bool idle() const {
    const Lock lock(*mutex_);
    return Gate::idle();
  }
  uint32_t layers_reached() const {
    const Lock lock(*mutex_);
    return Gate::layers_reached();
  }
  int64_t last_window_ns() const {
    const Lock lock(*mutex_);
    return Gate::last_window_ns();
  }
  int64_t opens_after(int64_t now) const {
    const Lock lock(*mutex_);
    return Gate::opens_after(now);
  }

  bool gates(Traffic traffic) const { return rules().gated[static_cast<size_t>(traffic)]; }
  int64_t deadline_ns(int64_t since_ns) const { return since_ns + rules().deadline_ns; }

  // Brings the gate and the counts up to date with the engine.
  void refresh();
  StepCounts counts() const {
    const Lock lock(*mutex_);
    return counts_;
  }
  // How many of the layer's bytes may go now. The caller spends what it takes.
  uint64_t allow(Traffic traffic, Wait& wait, bool awaited, int64_t now);
  void count_late(Traffic traffic, Wait& wait);

  // review() resumes the stream when there is room, when it can wait no more, or at `until_ns`.
  void park(std::shared_ptr<GatedStream> stream, int64_t until_ns) {
    parked_.push_back({std::move(stream), until_ns});
  }
  bool has_parked() const { return !parked_.empty(); }
  // Returns when to call again.
  int64_t review(int64_t now, Wakeups& wakeups);
  // Each stream asks the gate again.
  void resume_all(int64_t now, Wakeups& wakeups);
  void clear() { parked_.clear(); }

 private:
  using Lock = std::lock_guard<Mutex>;

  struct Parked {
    std::shared_ptr<GatedStream> stream;
    int64_t until_ns;
  };

  uint64_t budgeted_room(int64_t now) const {
    const Lock lock(*mutex_);
    return budget_ ? room(now, std::cref(budget_)) : room(now);
  }
  void trace(const Phase& next);

  const uint64_t rank_;
  DeviceProgress& progress_;
  Stats& stats_;
  Trace& trace_;
  std::shared_ptr<Mutex> mutex_ = std::make_shared<Mutex>();
  std::function<uint64_t()> budget_;
  uint64_t next_phase_ = 0;
  uint64_t counts_version_ = 0;
  StepCounts counts_;
  int64_t step_began_ns_ = 0;
  std::vector<Parked> parked_;
};

}  // namespace kvxferd
