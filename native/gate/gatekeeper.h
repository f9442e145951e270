// Applies one rank's gate to its copies, and keeps the streams that wait at it.
//
// The gate is a matter of timing only: whatever the engine is blocked on passes, and so does
// whatever has waited for the deadline. Everything here needs the data plane's lock.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "dataplane/data_plane.h"
#include "gate/gate.h"

namespace kvxferd {

class Outbound;

// One layer of one transfer, at the gate.
struct Wait {
  int64_t since_ns = 0;
  bool begun = false;  // some of its bytes have passed
  bool late = false;
};

class Gatekeeper {
 public:
  Gatekeeper(DataPlane& data_plane, uint64_t attached,
             std::shared_ptr<DeviceProgress> device_progress, const GateRules& rules)
      : gate(rules),
        data_plane_(data_plane),
        attached_(attached),
        device_progress_(std::move(device_progress)) {}

  bool gates(Traffic traffic) const { return gate.rules().gated[static_cast<size_t>(traffic)]; }
  int64_t deadline_ns(int64_t since_ns) const { return since_ns + gate.rules().deadline_ns; }

  // Brings the gate and the counts up to date with the engine.
  void refresh();
  const StepCounts& counts() const { return counts_; }
  // How many of the layer's bytes may go now. The caller spends what it takes.
  uint64_t allow(Traffic traffic, Wait& wait, bool awaited, int64_t now);
  void count_late(Traffic traffic, Wait& wait);

  // Resumes the stream when there is room, when the engine waits for it, or at `until_ns`.
  void park(std::shared_ptr<Outbound> stream, int64_t until_ns, Wakeups& wakeups);
  bool has_parked() const { return !parked_.empty(); }
  // Returns when to call again.
  int64_t review(int64_t now, Wakeups& wakeups);
  // Each stream asks the gate again.
  void resume_all(int64_t now, Wakeups& wakeups);
  void clear() { parked_.clear(); }

  Gate gate;
  std::function<uint64_t()> budget;  // of a window, in place of the rules' own

 private:
  struct Parked {
    std::shared_ptr<Outbound> stream;
    int64_t until_ns;
  };

  uint64_t room(int64_t now) const {
    return budget ? gate.room(now, std::cref(budget)) : gate.room(now);
  }
  void trace(const Phase& next);

  DataPlane& data_plane_;
  const uint64_t attached_;
  const std::shared_ptr<DeviceProgress> device_progress_;
  uint64_t next_phase_ = 0;
  uint64_t edition_ = 0;
  StepCounts counts_;
  int64_t step_began_ns_ = 0;
  std::vector<Parked> parked_;
};

}  // namespace kvxferd
