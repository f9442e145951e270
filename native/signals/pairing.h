// Decides which declared step a foreign sender's messages belong to. Pure: no queue, no clock.
//
// The messages carry no step id, so the n-th run (counter 0, 1, 2, ...) is paired with the n-th
// step, whichever comes first. Pairing a run with too early a step only delays bytes. Pairing it
// with too late a step would send them unwritten, and equal chunks do not rule that out. So after
// anything unexpected, signals count for nothing until the next barrier.
#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "signals/message.h"

namespace kvxferd {

// The first `layers` layers of this step are written.
struct Reached {
  uint64_t step;
  uint32_t layers;

  bool operator==(const Reached&) const = default;
};

class Pairing {
 public:
  // Runs that may wait for their steps, and steps whose chunks are remembered.
  static constexpr size_t kPendingMax = 64;
  // After this many steps in a row have ended with a run owed, it is taken as lost, not late.
  static constexpr uint64_t kOwedMax = 8;

  // Only steps that have a run are numbered here, without gaps.
  std::optional<Reached> declare(uint64_t step, Chunks chunks);
  std::optional<Reached> signal(uint32_t counter, Chunks chunks);
  void barrier(uint64_t step);

  bool in_doubt() const { return in_doubt_; }

 private:
  struct Run {
    Chunks chunks;
    uint32_t length;
  };

  std::optional<Reached> match(uint64_t step);
  std::nullopt_t doubt();

  bool in_doubt_ = true;
  uint64_t next_run_ = 0;  // the step that the next run belongs to
  uint64_t level_at_ = 0;  // the last barrier at which every step had had its run
  uint64_t last_declared_ = 0;
  std::map<uint64_t, Run> runs_;  // the current run, and earlier ones that await their step
  std::map<uint64_t, Chunks> steps_;
};

}  // namespace kvxferd
